"""A declared shape never overrides the graph, and a count that relies on one has a note."""

import pytest

from scnnbench import analyze

UNPOOL = """
    p, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
    s = Shape(x)
    u = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(p, i, s)
"""
CONV = "Conv<pads = [1, 1, 1, 1]>(u, w)"
STALE_DECLARATION = "<float[1, 4, 8, 8] u>"
BRANCH = f"b () => (float[1, 8, 8, 8] c) {STALE_DECLARATION} {{ %s c = {CONV} }}"
# The value u has the shape of x in each graph, but is declared as 1x4x8x8.
GRAPHS = {
    "value_info": f"(float[] y) {STALE_DECLARATION} {{ %s y = {CONV} }}",
    "output": f"(float[1, 4, 8, 8] u, float[1, 8, 8, 8] y) {{ %s y = {CONV} }}",
    "subgraph": f"""(float[] y) {{
        t = Constant<value = bool {{1}}>()
        y = If<then_branch = {BRANCH}, else_branch = e () => (float[] d) {{ d = Relu(x) }}>(t)
    }}""",
    "function": f"""(float[] y) {STALE_DECLARATION} {{ u = my.Block(x) y = {CONV} }}
        <domain: "my", opset_import: ["": 17]> Block (x) => (u) {STALE_DECLARATION} {{ %s }}""",
}


@pytest.mark.parametrize("sizes", ["?, ?", "H, W", "-1, -1"])
@pytest.mark.parametrize("location", GRAPHS)
def test_stale_declarations_are_ignored(write_graph, location, sizes):
    header = f"g (float[1, 4, {sizes}] x) => "
    counts = analyze(
        write_graph(header + GRAPHS[location] % UNPOOL, w=(8, 4, 3, 3)), (1, 4, 32, 32)
    )
    assert (counts.macs, counts.uncounted, counts.notes) == (288 * 32 * 32, [], [])
    path = write_graph(header + GRAPHS[location] % "u = my.Unknown(x)", w=(8, 4, 3, 3))
    counts = analyze(path, (1, 4, 32, 32))
    assert (counts.macs, counts.uncounted) == (0, ["my::Unknown", "Conv"])


@pytest.mark.parametrize(
    ("input_shape", "declarations", "expected_macs"),
    [
        ("N, 4, H, W", "float[N, 4, H, W] u", 288 * 32 * 32),
        ("N, 4, 32, 32", "float[N, 4, 32, 32] u", 288 * 32 * 32),
        ("N, 4, H, W", "float[N, 4, 8, 8] u", 0),  # only the batch was dynamic at export
        ("1, 4, 32, 32", "float[1, 4, 8, 8] r, float[1, 4, 8, 8] u", 0),  # the input was edited
    ],
)
def test_unknown_operator_output(write_graph, input_shape, declarations, expected_macs):
    text = f"""g (float[{input_shape}] x) => (float[] y) <{declarations}> {{
        r = Relu(x) u = my.Unknown(r) y = {CONV}
    }}"""
    counts = analyze(write_graph(text, w=(8, 4, 3, 3)), (1, 4, 32, 32))
    assert counts.macs == expected_macs
    assert any("declares" in note for note in counts.notes) == bool(expected_macs)


@pytest.mark.parametrize(
    "selection",
    [
        "u = Compress<axis = 0>(x, mask)",
        "n = NonZero(mask) t = Transpose(n) u = GatherND(x, t)",
        "u, i = TopK<axis = 0>(x, k)",
    ],
)
def test_data_dependent_shape_is_not_read_from_a_declaration(write_graph, selection):
    text = f"""g (float[9, 4] x, bool[9] mask, int64[1] k) => (float[] y) <float[2, 4] u> {{
        {selection} y = MatMul(u, w)
    }}"""
    counts = analyze(write_graph(text, w=(4, 3)))
    assert (counts.macs, counts.uncounted) == (0, ["MatMul"])
    assert any("depend on the data" in note for note in counts.notes)
