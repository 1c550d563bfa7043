"""The stated limits on input. The protos and the docs repeat them."""

MESSAGE_BYTES = 16 * 2**20
STOP_STRINGS = 64
STOP_STRING_CHARACTERS = 256
STOP_TOKEN_IDS = 1024
ALTERNATIVES = 20
SAMPLES = 128
LOGIT_BIAS_ENTRIES = 1024
LABEL_CHARACTERS = 256  # of a request id or a cache salt
JSON_VALUES = 2_000_000  # of an HTTP body, counted as commas
JSON_BRACKETS = 200_000
HTTP_CHOICES = 2048  # prompts times n
HTTP_MESSAGES = 10_000
HTTP_ANSWER_TOKENS = 2_000_000  # counting alternatives
TEMPLATE_VARIABLE_BYTES = 2**16
HTTP_HELD_BYTES = 2**28  # of all unfinished bodies and unread whole answers
TOKENIZED = 2**17  # tokens to or from text over HTTP, or the context if that is longer
UNREAD_TOKENS = 500_000  # of one stream, counting alternatives; about 100 MB
FULL_BACKLOGS = 4  # all streams together may have this many times as much
QUIET_SECONDS = 60  # after which a client is asked whether it is still there
UNREAD_STEPS = 10_000  # of one watcher
LOAD_REQUESTS = 1_000_000  # of one run of bench or simulate
LOAD_TOKENS = 10_000_000  # of one of its prompts or answers
DATASET_BYTES = 2**31
INT32 = 2**31 - 1
