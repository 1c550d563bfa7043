"""A wrong draft head fails only by being rejected, so its drafts and logits are compared with a reference's."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.core.messages import KVChunk, RequestSpec, Reserve, Sampling
from jaxserve.processing.served_model import open_model
from jaxserve.tools.convert import convert
from tests import families, heads, tiny
from tests.marks import in_ci
from tests.runtime.test_speculation import Watched, assert_same

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("eager")]

GREEDY = SamplingParams(max_tokens=heads.OUTPUT, temperature=0, ignore_eos=True)
CROWDED = {"num_pages": 14}  # so that one of the two requests is preempted


class Recorded(Watched):
    """Keeps what the head proposes, and puts the expected tokens in its place, with every fifth one wrong."""

    def __init__(self, name, model, **options):
        super().__init__(model, speculative=heads.speculative(name), **options)
        self.expected = dict(zip(map(tuple, heads.PROMPTS), heads.expected(name), strict=True))
        self.proposer, self.proposals, self._states = self.engine._executor._proposer, [], []
        self._propose, self.proposer.propose = self.proposer.propose, self.propose
        self._run_pass, self.proposer._run_pass = self.proposer._run_pass, self.run_pass

    def run_pass(self, *arguments):
        results = self._run_pass(*arguments)
        self._states.append(np.array(self.proposer._states))
        return results

    def propose(self, slots, plan, target):
        self._states.clear()
        slots, wait = self._propose(slots, plan, target)
        tokens, cursors, made = np.array(slots.tokens), np.array(slots.cursor), []
        for number, (row, drafts) in enumerate(zip(plan.rows, wait(), strict=True)):
            prompt, cursor = tuple(row.spec.prompt), int(cursors[row.slot])
            answer = [*prompt, *self.expected[prompt]["tokens"]]
            made.append([answer[at] ^ (at % 5 == 0) for at in range(cursor + 1, cursor + 1 + row.lookahead)])
            tokens[row.slot, cursor + 1 : cursor + 1 + row.lookahead] = made[-1]
            states = [one[number] for one in self._states[: row.lookahead]]
            self.proposals.append((prompt, cursor - len(prompt), drafts, states))
        return slots._replace(tokens=tokens), lambda: made

    def differences(self):
        """Returns, for each draft since the last call, whether it is the reference's, and its logits' worst error."""
        states, drafts, wanted_drafts, wanted = [], [], [], []
        for prompt, index, own_drafts, own_states in self.proposals:
            if own_drafts and index < len(self.expected[prompt]["drafts"]):
                states, drafts = states + own_states, drafts + own_drafts
                wanted_drafts += self.expected[prompt]["drafts"][index][: len(own_drafts)]
                wanted += self.expected[prompt]["logits"][index][: len(own_drafts)]
        self.proposals.clear()
        head, states = self.proposer._model.model, np.array(states)
        normed = states if head.head_spec.feeds_normed else head.stem.norm(states)
        logits, _ = head.logits(self.proposer._target.model.stem, normed)
        return np.equal(drafts, wanted_drafts), np.abs(np.array(logits)[:, heads.LOGITS] - wanted).max(axis=1)

    def check(self, prompts, **labels):
        outputs = self.ask(prompts, GREEDY, **labels)
        assert [output.token_ids for output in outputs] == [self.expected[tuple(one)]["tokens"] for one in prompts]
        same, errors = self.differences()
        assert len(same) >= 12 * len(prompts) and same.all() and errors.max() < 2e-3
        assert 0 < self.counts[0] < self.counts[1]
        return outputs

    def hand_over(self, prompt):
        """Plays both servers of a handoff, with two salts. Returns how many tokens the second had to compute."""

        def run(command, until):
            self.engine.handle(command)
            messages = []
            while not (self.engine.idle and any(map(until, messages))):
                messages += self.engine.step().transfer_messages
            return messages

        spec = RequestSpec(10**6, list(prompt), len(prompt) + heads.OUTPUT, Sampling(temperature=0), salt="decode")
        last = Sampling(temperature=0, logit_bias={prompt[-1]: 100})
        run(Reserve(1, spec), bool)
        run(Reserve(2, spec, 0), bool)
        prefill = RequestSpec(10**6 + 1, prompt[:-1], len(prompt), last, salt="prefill", transfer=2)
        for chunk in run(prefill, lambda message: isinstance(message, KVChunk)):
            if isinstance(chunk, KVChunk):
                self.engine.handle(KVChunk(1, chunk.number, chunk.data))
        self.steps.clear()
        self.engine.handle(RequestSpec(spec.id, spec.prompt, spec.max_total_tokens, spec.sampling, transfer=1))
        while not self.engine.idle:
            self.engine.step()
        return self.steps[0].work.tokens


@pytest.mark.parametrize(
    ("name", "options"),
    in_ci(
        [
            ("deepseek_v3", CROWDED | {"preemption": "swap"}),
            ("safeailab", CROWDED),
            ("qwen3_5_moe", CROWDED | {"preemption": "swap", "tensor_parallel_size": 2}),
            ("speculators", CROWDED | {"preemption": "swap", "tensor_parallel_size": 2}),
            ("glm4_moe", {"batching": "static", "async_scheduling": False, "max_batch_delay_ms": 1}),
            ("qwen3_5", {}),
            ("specforge", {"context_parallel_size": 2}),
            ("glm4_moe_lite", {"tensor_parallel_size": 2}),
            ("speculators_qwen3", {"batch_invariant": True}),
        ],
        0,
        1,
        rotating=range(2, 6),
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_drafts_are_the_reference_s_in_chunks_from_the_cache_and_after_a_preemption(name, options, tmp_path):
    served = Recorded(name, heads.write_target(name, tmp_path), **options)
    served.check(heads.PROMPTS, cache_salt="together")
    assert served.engine.scheduler.stats().preemptions or "num_pages" not in options
    first, second = heads.PROMPTS
    cached = [served.check([prompt])[0].usage.cached_tokens for prompt in (first, first, second)]
    # The third page ends with KV that was made from the first prompt's next token.
    assert cached[:2] == [0, 20] and cached[2] in ((0, 8) if "qwen3_5" in name else (8,))
    if options.get("preemption") == "swap":
        assert served.hand_over(first) == 1
        same, errors = served.differences()
        assert len(same) >= 12 and same.all() and errors.max() < 2e-3


@pytest.mark.parametrize(
    ("name", "scheme"), in_ci([("glm4_moe", "int8"), ("qwen3_5", "int4"), ("deepseek_v3", "auto")], rotating=[0])
)
def test_a_converted_checkpoint_keeps_the_prediction_layer_as_loading_would_round_it(name, scheme, tmp_path):
    published = heads.write_target(name, tmp_path / "published")
    convert(Options(model=str(published), quantization=scheme, dtype="float32"), str(tmp_path / "own"), overwrite=False)
    direct = Watched(published, speculative="mtp", quantization=scheme)
    converted = Watched(tmp_path / "own", speculative="mtp")
    assert converted.engine.identity["draft model"] == direct.engine.identity["draft model"]
    assert_same(converted.ask(heads.PROMPTS, GREEDY), direct.ask(heads.PROMPTS, GREEDY))
    assert converted.counts == direct.counts and direct.counts[1]


@pytest.mark.rotating
def test_a_quantized_head_s_logits_stay_near_the_reference_s(tmp_path):
    served = Recorded(
        "safeailab", heads.write_target("safeailab", tmp_path), quantization="int8", kv_cache_dtype="int8"
    )
    served.ask(heads.PROMPTS[:1], replace(GREEDY, max_tokens=4))
    served.proposals[:] = [proposal for proposal in served.proposals if proposal[1] == 0]
    assert 1e-3 < served.differences()[1][0] < 0.5


@pytest.mark.rotating
def test_sampled_output_is_the_plain_output_with_a_bias_and_under_an_adapter(tmp_path):
    target = heads.write_target("safeailab", tmp_path / "target")
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    random = np.random.default_rng(0)
    factors = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{side}.weight": random.normal(0, 0.3, shape)
        for layer in range(heads.DEEP_LLAMA["num_hidden_layers"])
        for side, shape in (("A", (2, 128)), ("B", (32, 2)))
    }
    save_file({key: one.astype("f") for key, one in factors.items()}, adapter / "adapter_model.safetensors")
    drafted = Watched(target, speculative=heads.speculative("safeailab"), lora_modules={"tuned": str(adapter)})
    plain = Watched(target, lora_modules={"tuned": str(adapter)})
    offsets = np.array(drafted.engine._executor._proposer._model.model.stem.offsets.weight[...], int)
    few = dict.fromkeys((int(offsets[number] + number) for number in (9, 30)), 15)
    params = replace(GREEDY, temperature=3, seed=2, logit_bias=few, logprobs=0, max_tokens=30)
    for labels in {}, {"adapter": "tuned"}:
        assert_same(drafted.ask(heads.PROMPTS, params, **labels), plain.ask(heads.PROMPTS, params, **labels))
        assert drafted.counts[0] > 15  # which takes the target's noise and bias, on the right ids


def test_a_checkpoint_with_no_prediction_layer_is_refused_by_name(tiny_llama, tmp_path):
    without = shutil.copytree(families.FOLDER / "deepseek_v3", tmp_path / "without")
    config = json.loads((without / "config.json").read_text())
    (without / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 0}))
    for model, cause in (
        (tiny_llama, "which llama models lack"),
        (without, "the num_nextn_predict_layers of config.json says that there are none"),
        (families.FOLDER / "glm4_moe", "the weights have no tensor under layers.2"),
        (families.FOLDER / "qwen3_5", "the weights have no tensor under mtp"),
    ):
        with pytest.raises(InvalidArgument, match=f"--speculative mtp needs prediction layers.*{cause}"):
            LLM(model, speculative="mtp", **tiny.OPTIONS)


@pytest.mark.rotating
def test_a_converted_checkpoint_with_no_prediction_layer_is_refused_by_name(tmp_path):
    convert(Options(model=str(families.FOLDER / "glm4_moe")), str(tmp_path / "own"), overwrite=False)
    with pytest.raises(InvalidArgument, match=r"needs prediction layers, and .*own has none"):
        open_model(Options(model=str(tmp_path / "own"), speculative="mtp"))


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"target_hidden_size": 64}, {}, "for a model with a hidden size of 64 and 259 tokens"),
        ({"num_hidden_layers": 2}, {}, "its num_hidden_layers is 2"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 9]}}, {}, "not distinct layers of 9"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state is false"),
        ({"speculators_model_type": "dflash"}, {}, "only eagle3 is supported"),
        ({"draft_vocab_size": "many"}, {}, "its draft_vocab_size is many"),
        ({"fc_norm": False}, {}, "has fc_norm.0.weight, which its config.json does not call for"),
        ({}, {"fc.bias": np.zeros(32, "f")}, "has fc.bias"),
        ({}, {"d2t": np.full(61, 250)}, "d2t maps a draft token to an id outside the model's 259"),
        ({}, {"d2t": None}, "no tensor d2t"),
    ],
)
def test_an_eagle3_head_that_would_draft_wrongly_is_refused_by_name(tmp_path, config, tensors, cause):
    head = shutil.copytree(heads.FOLDER / "specforge", tmp_path / "head")
    (head / "config.json").write_text(json.dumps(json.loads((head / "config.json").read_text()) | config))
    stored = load_file(head / "model.safetensors") | tensors
    save_file({key: one for key, one in stored.items() if one is not None}, head / "model.safetensors")
    with pytest.raises(InvalidArgument, match=cause):
        LLM(heads.write_target("specforge", tmp_path / "target"), speculative=str(head), **tiny.OPTIONS)
