"""Policy: rule precedence, pattern syntax, serialization and validation."""

import copy
import json
import pickle
import random
import resource

import ml_dtypes
import numpy as np
import pytest
import yaml

import halfwire
from halfwire import Policy
from harness import parametrize_worlds, run_job
from harness.arrays import assert_same_bits, copy_to_device, make_gaussian
from reference import compute_all_reduce


def test_last_matching_rule_takes_precedence():
    policy = Policy("FP16", {"*.bias": None, "embed.*": "bf16", "h.[01].w?": "Int8"})
    names = ["head.weight", "head.bias", "embed.bias", "h.1.wq", "h.2.wq", "x.embed.y"]
    assert [policy.get(name) for name in names] == ["fp16", "none", "bf16", "int8", "fp16", "fp16"]


def test_setting_an_existing_pattern_moves_it_last():
    policy = Policy("fp16", {"*.bias": "none", "embed.*": "bf16"})
    revision = policy._revision
    policy.set("*.bias", "fp8")
    assert policy.get("embed.bias") == "fp8"
    assert policy._revision > revision
    assert Policy.from_dict(policy.to_dict()).get("embed.bias") == "fp8"


@pytest.mark.parametrize(
    "copy_policy",
    [
        lambda policy: Policy.from_dict(json.loads(json.dumps(policy.to_dict()))),
        lambda policy: Policy.from_dict(json.loads(json.dumps(policy.to_dict(), sort_keys=True))),
        lambda policy: Policy.from_dict(yaml.safe_load(yaml.safe_dump(policy.to_dict()))),
        lambda policy: Policy(policy.default, policy.to_dict()["rules"]),
        lambda policy: pickle.loads(pickle.dumps(policy)),
        copy.deepcopy,
    ],
    ids=["json", "sorted json", "yaml", "constructor", "pickle", "deepcopy"],
)
def test_policy_survives_serialization(copy_policy):
    restored = copy_policy(Policy("int8", {"z*": "none", "*a": "bf16"}))
    assert [restored.default, restored.get("za"), restored.get("zb")] == ["int8", "bf16", "none"]


def test_check_names_a_pattern_that_matches_nothing():
    policy = Policy("fp16", {"*.bias": "none", "embd.*": "bf16"})
    policy._check(["embd.bias"])
    with pytest.raises(ValueError, match=r"embd\.\*"):
        policy._check(["embed.bias"])


@pytest.mark.parametrize(
    ("make_policy", "error_type", "message"),
    [
        (lambda: Policy("fp12"), ValueError, "fp12.*int8"),
        (lambda: Policy("fp16", {"a": "quarter"}), ValueError, "quarter.*fp16"),
        (lambda: Policy(np.float64), ValueError, "float64.*fp16"),
        (lambda: Policy("float8_e5m2"), ValueError, "e5m2.*fp8"),
        (lambda: Policy("fp16", {"a[": "none"}), ValueError, r"a\["),
        (lambda: Policy(16), TypeError, "int"),
        (lambda: Policy.from_dict({"defualt": "fp16"}), ValueError, "defualt"),
        (lambda: Policy("fp16", "*.bias"), TypeError, "rules.*str"),
        (lambda: Policy("fp16", ["ab"]), ValueError, "rule 0.*pair.*'ab'"),
        (lambda: Policy("fp16", [["a", "none"], ["b"]]), ValueError, r"rule 1.*\['b'\]"),
        (lambda: Policy("fp16", {7: "none"}), TypeError, "pattern.*string.*7"),
        (lambda: Policy("fp16", {"{" * 10_000: "none"}), ValueError, "nested too deeply"),
        (lambda: Policy("fp16", {"a\x1b[": "none"}), ValueError, r"a\\u\{1b\}\["),
    ],
)
def test_invalid_policy_raises(make_policy, error_type, message):
    with pytest.raises(error_type, match=message):
        make_policy()


def test_to_dict_lists_rules_by_increasing_precedence():
    policy = Policy("int8", {"z*": "none", "*a": "bf16", "m": "fp8"})
    policy.set("z*", "int4")
    rules = [["*a", "bf16"], ["m", "fp8"], ["z*", "int4"]]
    assert policy.to_dict() == {"version": 2, "default": "int8", "rules": rules}


def test_random_policies_survive_sorted_keys():
    generator = random.Random(0)
    for _ in range(50):
        patterns = ["".join(generator.choices("ab*?", k=3)) for _ in range(8)]
        policy = Policy(
            "fp16", {pattern: generator.choice(halfwire.FORMATS) for pattern in patterns}
        )
        assert Policy.from_dict(yaml.safe_load(yaml.safe_dump(policy.to_dict()))) == policy


def test_version_1_dict_loads():
    policy = Policy.from_dict({"default": "int8", "rules": {"z*": "none", "*a": "bf16"}})
    assert [policy.get(name) for name in ("x", "za", "zb")] == ["int8", "bf16", "none"]
    assert Policy.from_dict({}) == Policy.from_dict({"rules": None}) == Policy("fp16")


def test_pickle_with_a_rules_dict_loads():
    pickled = b"chalfwire\nPolicy\n(Vint8\n(dVz*\nVnone\nsV*a\nVbf16\nstR."
    assert pickle.loads(pickled) == Policy("int8", [("z*", "none"), ("*a", "bf16")])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"groups": [], "version": 3}, "version 3.*upgrade"),
        ({"version": 0}, "version.*not 0"),
        ({"version": True}, "version.*not True"),
        ({"version": "two"}, "version.*not 'two'"),
        ({"version": 2, "default": "fp16"}, "rules"),
        ({"version": 2, "rules": []}, "default"),
        ({"version": 2, "default": "fp16", "rules": {"a": "none"}}, "list of"),
        ({"version": 2, "default": "fp16", "rules": [["a", "none", "x"]]}, "rule 0"),
    ],
)
def test_newer_or_corrupt_dict_raises(data, message):
    with pytest.raises(ValueError, match=message):
        Policy.from_dict(data)


@pytest.mark.parametrize(
    ("expected", "spellings"),
    [
        ("none", ["float32", "FP32", "torch.float32", np.float32, np.dtype("f4")]),
        ("fp16", ["float16", " Half ", "torch.float16", "np.float16", np.half, np.dtype("f2")]),
        ("bf16", ["BFloat16", "torch.bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)]),
        ("int8", ["torch.int8", np.int8]),
        ("fp8", ["float8", "torch.float8_e4m3fn", ml_dtypes.float8_e4m3fn]),
    ],
)
def test_dtypes_and_their_names_are_formats(expected, spellings):
    for spelling in spellings:
        assert Policy(spelling, {"a": spelling}) == Policy(expected, {"a": expected})


@parametrize_worlds("threads:2", "nccl:2")
def test_compression_accepts_a_policy_dict(pool):
    def run_rank(rank):
        inputs = [make_gaussian(600, peer) for peer in range(rank.size)]
        version_1 = {"default": "bfloat16", "rules": {"*.bias": "float32"}}
        for compression in (version_1, Policy.from_dict(version_1).to_dict()):
            tensors = {
                name: copy_to_device(inputs[rank.rank], rank.device) for name in ("w", "a.bias")
            }
            rank.comm.all_reduce(tensors, compression, accumulate="f32")
            assert_same_bits(tensors["w"], compute_all_reduce(inputs, "bf16"))
            assert_same_bits(tensors["a.bias"], compute_all_reduce(inputs, "none"))
        with pytest.raises(ValueError, match='patterns go under "rules"'):
            rank.comm.all_reduce(tensors, {"w": "int8"})

    pool.run(run_rank)


@pytest.mark.parametrize(
    ("pattern", "matching_name", "other_name"),
    [
        ("a*b", "a.x/y\nb", "a.b.c"),
        ("h.[!0-3].w", "h.4.w", "h.3.w"),
        ("*.{q,k}_proj.*", "m.k_proj.w", "m.v_proj.w"),
        ("a\\*", "a\\b", "a*"),
        ("w[[]0[]][*]", "w[0]*", "w[0]x"),
        ("*.größe.*", "m.größe.w", "m.grosse.w"),
        pytest.param("*a" * 200 + "b", "a" * 400 + "b", "a" * 400 + "bc", id="many stars"),
        pytest.param("{a,aa}" * 200, "a" * 300, "a" * 300 + "b", id="many alternatives"),
    ],
)
def test_glob_pattern_matches_only_the_expected_name(pattern, matching_name, other_name):
    policy = Policy("fp16", {pattern: "none"})
    assert [policy.get(matching_name), policy.get(other_name)] == ["none", "fp16"]


def test_error_escapes_control_characters_of_names():
    with pytest.raises(ValueError) as raised:
        Policy("fp16", {"x\ay": "none"})._check(["a\nb", "\x1b[2J", "größe"])
    assert str(raised.value).isprintable()
    assert r"a\nb, \u{1b}[2J, größe" in str(raised.value)


@pytest.mark.parametrize(
    ("template", "rule_count"),
    [("*.layers.{}.*", 3000), ("*.layers.{}.*", 100_000), ("m.layers.{}.w", 100_000)],
)
def test_memory_is_linear_in_rules_and_names(template, rule_count):
    def run_rank():
        with open("/proc/self/statm") as statm:
            mapped_bytes = int(statm.read().split()[0]) * resource.getpagesize()
        limit = mapped_bytes + (16 << 20) + 4096 * rule_count
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        policy = Policy("fp16")
        for formats in (["int8", "bf16"], ["none", "fp8"]):
            for layer in range(rule_count):
                policy.set(template.format(layer), formats[layer % 2])
            for layer in range(rule_count):
                assert policy.get(f"m.layers.{layer}.w") == formats[layer % 2]

    run_job(run_rank, "single_process")
