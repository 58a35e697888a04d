"""Checks preemption in a real engine whose cache holds four prompts, but not their answers."""

from stitching import greedy, prompt

PREEMPTING = {"max_model_len": 256, "max_num_batched_tokens": 128}


def check_preemption(engine, model, new_tokens):
    prompts = [prompt(100, seed) for seed in range(4)]
    expected = [greedy(model, ids, new_tokens) for ids in prompts]
    hits_before = engine.call("counter", "vllm:tiffin_hit_tokens")
    assert [answer for answer, _ in engine.generate(prompts, new_tokens)] == expected
    assert engine.call("counter", "vllm:num_preemptions") > 0
    assert engine.call("counter", "vllm:tiffin_hit_tokens") > hits_before
    assert engine.generate(prompts, 8) == [(answer[:8], 96) for answer in expected]
    # The next turn finds the answer too.
    turn = prompts[0] + expected[0] + prompt(5)
    assert engine.generate([turn]) == [(greedy(model, turn), (100 + new_tokens) // 16 * 16)]
    assert engine.call("counter", "vllm:tiffin_load_failures") == 0
