"""Everything between text and token ids: tokenizers, chat templates, tool formats, reply parsers and grammars."""
