"""The sizes that `check` says work, and when a size that fails is a finding."""

import pytest

from support import make_feed, parse, session, static_check

TABLE = f"float[16] table = {{{', '.join(['1'] * 16)}}}"
CONSTANTS = f"""<{TABLE}, int64 zero = {{0}}, int64 one = {{1}}, int64[1] z = {{0}},
    int64[1] o = {{1}}, int64[2] rows = {{-1, 6}}, int64[1] all = {{62}}>"""
POSITIONS = "p = Size(past) t = Size(x) e = Add(p, t) r = Range(p, e, one)"
STEP = f"{POSITIONS} w = Gather(table, r) y = Add(x, w)"
MERGED = f"""y = If(cached) <then_branch = a () => (float[?] y1) {{ {STEP.replace("y =", "y1 =")} }},
    else_branch = b () => (float[?] y2) {{ y2 = Neg(x) }}>"""


def model_of(body, inputs="float[T] x"):
    return parse(f"g ({inputs}) => (out) {CONSTANTS} {{ {body} out = ReduceSum(y) }}")


def decoder(body=STEP, more=""):
    return model_of(body, f"float[P] past, float[T] x{more}")


def runs(model, **lengths):
    loaded = session(model)
    try:
        loaded.run(None, make_feed(model, {name: [n] for name, n in lengths.items()}))
    except Exception:
        return False
    return True


@pytest.mark.parametrize(
    ("body", "line", "good", "bad"),
    [
        ("t = Shape(x) w = Slice(table, z, t) y = Add(x, w)", "T: 1..16", [1, 16], [17]),
        ("t = Size(x) r = Range(zero, t, one) y = Gather(table, r)", "T: 1..16", [1, 16], [17]),
        ("y = Reshape(x, all)", "only T = 62", [62], [61, 63]),
        ("y = Add(x, table)", "only T = 16", [16], [15, 17]),
        ("y, i = TopK(x, all)", "T: at least 62", [62], [61]),
    ],
)
def test_a_limit_is_stated_and_is_no_finding(body, line, good, bad):
    model = model_of(body)
    report = static_check(model)
    assert (report.contract, report.findings) == ([line], [])
    assert all(runs(model, x=n) for n in good) and not any(runs(model, x=n) for n in bad)
    assert not static_check(model, dims={"T": (good[0], good[-1])}).findings
    beyond = static_check(model, dims={"T": (2, 100)})
    assert beyond.contract == [line]
    assert not runs(model, x=beyond.findings[0].dims["T"])


def test_sizes_that_fail_between_those_that_work_are_a_finding():
    report = static_check(model_of("y = Reshape(x, rows)"))
    assert report.contract == ["T: multiples of 6"] and len(report.findings) == 1


@pytest.mark.parametrize(
    "body",
    [
        STEP,
        f"{POSITIONS} a = Unsqueeze(p, z) b = Unsqueeze(e, z) w = Slice(table, a, b) y = Add(x, w)",
    ],
)
@pytest.mark.parametrize(
    ("dims", "is_fault"),
    [
        ([], False),
        (["P=..1000"], True),
        (["P=..15"], False),
        (["T=..16"], False),
        (["P=..15", "T=1"], False),
        (["P=..15", "T=..3"], True),
        (["P=20"], True),
    ],
)
def test_a_limit_on_a_sum(body, dims, is_fault):
    model = decoder(body)
    report = static_check(model, dims=dims)
    assert report.contract == ["P + T <= 16"]
    assert bool(report.findings) == is_fault
    for finding in report.findings:
        assert not runs(model, past=finding.dims["P"], x=finding.dims["T"])


@pytest.mark.parametrize(("high", "is_fault"), [(16, False), (17, True)])
def test_a_range_for_a_sum_bounds_its_parts(high, is_fault):
    model = decoder(more=", float[S] mask")
    report = static_check(model, dims=["S=P+T", f"S=..{high}", "P=..20", "T=..20"])
    assert bool(report.findings) == is_fault


@pytest.mark.parametrize(
    ("name", "line"), [("S", "S"), ('"P + T"', "mask:0"), ('"P + 1"', "mask:0")]
)
def test_a_mask_is_as_long_as_the_cache_and_the_new_tokens(name, line):
    model = decoder("k = Concat<axis=0>(past, x) y = Add(k, mask)", f", float[{name}] mask")
    report = static_check(model, dims=["P=..8", "T=..8"])
    assert (report.contract, report.findings) == ([f"{line} = P + T"], [])


def test_a_limit_in_a_branch_names_its_switch():
    model = decoder(MERGED, ", bool[1] cached")
    report = static_check(model)
    assert (report.contract, report.findings) == (["P + T <= 16 (if cached = true)"], [])
    (finding,) = static_check(model, dims=["P=..99"]).findings
    assert "cached = true" in finding.message


def test_ranges_that_never_meet_are_a_finding():
    model = decoder("y = MatMul(past, x)")
    assert not static_check(model, dims=["P=1..5", "T=3..9"]).findings
    assert static_check(model, dims=["P=1..5", "T=6..9"]).findings


def test_an_overflow_in_a_branch_counts_at_the_sizes_that_take_it():
    text = """g (float[N] x) => (int32 y) <int64 few = {{{}}}, int32 big = {{100000000}}> {{
        n = Size(x)  c = Less(n, few)  m = Cast<to=6>(n)
        y = If(c) <then_branch = t () => (int32 p) {{ p = Mul(m, big) }},
                   else_branch = e () => (int32 q) {{ q = Identity(m) }}> }}"""
    assert not static_check(parse(text.format(22)), dims=["N=..1000"]).findings
    (finding,) = static_check(parse(text.format(50)), dims=["N=..1000"]).findings
    assert finding.dims == {"N": 22}


def test_what_repeats_is_one_entry():
    body = " ".join(f"[add{i}] s{i + 1} = Add(s{i}, s0)" for i in range(30))
    (entry,) = static_check(parse(f"g (int64[N] s0) => (int64[N] s30) {{ {body} }}")).unproven
    assert (entry.node, len(entry.also)) == ("add0", 29)


def test_stored_ranges_that_fit_no_dim_are_mentioned():
    model = decoder()
    model.graph.metadata_props["pkg.torch.export.ExportedProgram.range_constraints"] = (
        "{s1: VR[2, 8]}"
    )
    assert "s1: VR[2, 8]" in static_check(model).unproven[-1].message


COUNT = "t = Size(x) r = Range(zero, t, one)"
ROTARY = f"""{COUNT} p = Unsqueeze(r, z) c = Unsqueeze(table, o) s = Constant<value_ints=[1,1,-1,1]>()
    a = Reshape(x, s) b = Concat<axis=3>(a, a)"""


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        (f"{COUNT} two = Add(one, one) h = Div(r, two) y = Gather(table, h)", 32),
        ("t = Shape(x) m = Expand(one, t) c = CumSum(m, zero) y = Gather(table, c)", 15),
        (f"{COUNT} y = ScatterElements(table, r, x)", 16),
        (f"{ROTARY} y = RotaryEmbedding(b, c, c, p)", 16),
        (f"{ROTARY} y = com.microsoft.RotaryEmbedding(b, p, c, c)", 16),
    ],
    ids=["halved", "counted", "scattered", "rotary", "contrib rotary"],
)
def test_other_ways_to_reach_the_end_of_a_table(body, limit):
    model = parse(f"g (float[T] x) => (y) {CONSTANTS} {{ {body} }}", opset=23)
    assert static_check(model).contract == [f"T: 1..{limit}"]
    assert runs(model, x=limit) and not runs(model, x=limit + 1)


POOL = "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)"


@pytest.mark.parametrize(
    ("body", "contract", "good", "bad"),
    [
        (
            f"{POOL} s = Constant<value_floats=[1.,1.,2.,2.]>() u = Resize(p, , s)"
            " y = Concat<axis=1>(u, x)",
            ["H: multiples of 2", "W: multiples of 2"],
            [4, 6],
            [4, 5],
        ),
        (
            f"{POOL} f = Flatten(p) y = MatMul(f, table)",
            ["max(H//2, 1)*max(W//2, 1) = 16"],
            [8, 8],
            [8, 10],
        ),
        (
            "h = Shape<start=2, end=3>(x) s = Concat<axis=0>(h, all) y = Reshape(x, s)",
            ["only W = 62"],
            [3, 62],
            [3, 61],
        ),
    ],
    ids=["u-net", "flattened", "traced width"],
)
def test_limits_on_two_dims_are_readable(body, contract, good, bad):
    model = model_of(body, "float[1,1,H,W] x")
    assert static_check(model).contract == contract
    session(model).run(None, make_feed(model, {"x": [1, 1, *good]}))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session(model).run(None, make_feed(model, {"x": [1, 1, *bad]}))


def test_a_limit_inside_a_function_is_stated():
    model = parse("""g (float[A,B] x, float[C,D] w) => (y) { y = lab.Join(x, w) }
        <domain: "lab", opset_import: ["": 18]> Join (a, b) => (c) { c = Concat<axis=0>(a, b) }""")
    assert static_check(model).contract == ["B = D"]


@pytest.mark.parametrize(
    ("name", "dims", "is_fault"),
    [
        ("6*U", [], False),
        ("6*U", ["6*U=6..60"], False),
        ("6*U", ["6*U=7"], True),
        ("3*U", [], True),
    ],
)
def test_a_derived_dim_takes_only_the_sizes_that_its_name_allows(name, dims, is_fault):
    model = model_of("y = Reshape(x, rows)", f'float["{name}"] x')
    report = static_check(model, dims=dims)
    assert bool(report.findings) == is_fault
    assert not any(runs(model, x=finding.dims[name]) for finding in report.findings)
