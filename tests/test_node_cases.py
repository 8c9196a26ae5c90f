"""A sample of ONNX's node tests. benchmarks/node_cases.py runs them all."""

from collections import Counter

from node_cases import cases, outcome, variants


def test_every_eighth_node_test():
    results = {
        (case.name, kind): outcome(proto, feed)
        for case in cases()[::8]
        for kind, proto, feed in variants(case)
    }
    assert {
        key: result for key, result in results.items() if result not in ("identical", "skipped")
    } == {}
    assert Counter(results.values())["identical"] > len(results) // 2
