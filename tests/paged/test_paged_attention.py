import pytest
import torch
from torch.nn import functional

from fastrl.reference import paged
from fastrl.reference.paged import MAX_GROUP_ROWS, MAX_TILE_ROWS, PAGE_SIZE

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1.2e-2, torch.float16: 1.5e-3}
WILD_PAGE = 2**30  # in table entries that must not be followed


class Batch:
    """Rows over a shuffled cache in which every slot that no row attends to holds NaN."""

    def __init__(self, heads=4, kv_heads=2, head_size=32, dtype=torch.float32, window=0):
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.dtype, self.window = dtype, window
        self.tables, self.rows, self.groups, self.pages = [], [], [], 0

    def alone(self, *lengths):
        for length in lengths:
            self.rows.append((self._sequence([], length), length - 1, 0))
        return self

    def samples(self, shared_pages, *lengths):
        """One group of sequences that begin with the same pages."""
        prefix = self._new_pages(shared_pages)
        self.groups.append((len(self.rows), len(lengths)))
        self.rows += [(self._sequence(prefix, length), length - 1, shared_pages) for length in lengths]
        return self

    def prefill(self, start, stop):
        """Consecutive tokens of one sequence, grouped over the pages that are full before them."""
        sequence = self._sequence([], stop)
        for first in range(start, stop, MAX_GROUP_ROWS):
            positions = range(first, min(first + MAX_GROUP_ROWS, stop))
            self.groups.append((len(self.rows), len(positions)))
            self.rows += [(sequence, position, (first + 1) // PAGE_SIZE) for position in positions]
        return self

    def padding(self):
        self.rows.append((0, -1, 0))
        self.groups.append((0, 0))
        return self

    def _new_pages(self, count):
        self.pages += count
        return list(range(self.pages - count, self.pages))

    def _sequence(self, prefix, length):
        self.tables.append(prefix + self._new_pages(-(-length // PAGE_SIZE) - len(prefix)))
        return len(self.tables) - 1

    def arguments(self):
        order = torch.randperm(self.pages + 1).int()
        table = torch.full((len(self.tables) + 1, max(map(len, self.tables), default=0) + 1), WILD_PAGE).int()
        for row, pages in zip(table, self.tables, strict=False):
            row[: len(pages)] = order[pages]
        unused = torch.ones(self.pages + 1, PAGE_SIZE, dtype=torch.bool)
        for sequence, position, _ in self.rows:
            seen = torch.arange(position + 1)[-self.window :]
            unused[table[sequence, seen // PAGE_SIZE], seen % PAGE_SIZE] = False
        cache = torch.randn(2, self.pages + 1, self.kv_heads, PAGE_SIZE, self.head_size)
        keys, values = cache.masked_fill(unused[:, None, :, None], torch.nan).to(self.dtype)
        sequences, positions, shared = (x.clone() for x in torch.tensor(self.rows).int().view(-1, 3).T)
        q = (2 * torch.randn(len(self.rows), self.heads, self.head_size)).to(self.dtype)
        q[positions < 0] = torch.nan
        return [
            q,
            keys,
            values,
            table,
            sequences,
            positions,
            shared,
            torch.tensor(self.groups).int().view(-1, 2),
        ]


def dense_attention(q, keys, values, table, sequences, positions, _shared, _groups, out, window):
    """An oracle for the reference itself."""
    out.zero_()
    for row in (positions >= 0).nonzero()[:, 0].tolist():
        length = int(positions[row]) + 1
        pages = table[sequences[row], : -(-length // PAGE_SIZE)]
        k, v = (x[pages].transpose(0, 1).flatten(1, 2)[:, :length][:, -window:] for x in (keys, values))
        out[row] = functional.scaled_dot_product_attention(q[row, :, None], k, v, enable_gqa=True)[:, 0]


def expected(target, arguments, window):
    wide = [x.double() if x.is_floating_point() else x for x in arguments]
    out = torch.empty_like(wide[0])
    (dense_attention if target.name == "reference" else paged.paged_attention)(*wide, out, window)
    return out


def run(target, kernels, arguments, window):
    arguments = [x.to(target.device) for x in arguments]
    out = torch.full_like(arguments[0], torch.nan)
    kernels.paged_attention(*arguments, out, window)
    return out.cpu()


def assert_matches(got, want):
    torch.testing.assert_close(got.double(), want, rtol=TOLERANCE[got.dtype], atol=TOLERANCE[got.dtype])


def check(target, kernels, batch):
    arguments = batch.arguments()
    assert_matches(run(target, kernels, arguments, batch.window), expected(target, arguments, batch.window))


def test_leftovers_in_a_page_stay_out(target, kernels):
    check(target, kernels, Batch().alone(5))


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_lengths_around_page_and_tile_edges(target, kernels, dtype):
    check(target, kernels, Batch(dtype=dtype).alone(1, 15, 16, 17, 64, 65))


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_groups_among_single_rows_and_padding(target, kernels, dtype):
    check(
        target,
        kernels,
        Batch(dtype=dtype).alone(20).samples(2, 33, 50, 32).padding().samples(1, 19).padding(),
    )


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 3), (7, 1), (6, 2), (16, 1), (20, 1), (71, 1)])
def test_query_heads_per_kv_head(target, kernels, heads, kv_heads):
    check(target, kernels, Batch(heads, kv_heads, 16, torch.float16).samples(1, 18, 23).alone(9))


@pytest.mark.parametrize("head_size", [2, 6, 34, 64, 80, 128, 250, 256])
def test_head_sizes(target, kernels, head_size):
    check(target, kernels, Batch(2, 1, head_size, torch.bfloat16).samples(2, 35, 49))


def test_a_full_group(target, kernels):
    check(target, kernels, Batch(7, 1, 16, torch.float16).samples(2, *range(32, 32 + MAX_GROUP_ROWS)))


@pytest.mark.parametrize("window", [0, 9])
def test_rows_of_one_sequence_as_groups(target, kernels, window):
    check(target, kernels, Batch(2, 1, window=window).prefill(14, 35))


@pytest.mark.parametrize("window", [1, 16, 21, 1000])
def test_windows_that_cover_all_some_or_none_of_the_shared_pages(target, kernels, window):
    check(target, kernels, Batch(2, 1, window=window).samples(3, 48, 50, 60, 90).alone(7, 70))


@pytest.mark.parametrize("window", [0, 700])
def test_long_contexts_that_split(target, kernels, window):
    check(target, kernels, Batch(2, 1, window=window).alone(1500, 3))
    check(target, kernels, Batch(2, 1, window=window).samples(70, 1125, 1500))


def test_many_rows_finish_from_their_groups_parts_without_a_merge(target, kernels):
    batch = Batch(2, 2, 16).samples(17, 280, 272, 300).alone(3).padding()
    check(target, kernels, batch.alone(*[1] * (0 if target.emulated else 300)))


def test_lines_of_the_table_may_overlap(target, kernels):
    arguments = Batch(2, 1).samples(1, 20, 40).alone(33).arguments()
    want, table = expected(target, arguments, 0), arguments[3].to(target.device)
    arguments[3] = table.flatten().unfold(0, table.shape[1], 1)
    arguments[4] *= table.shape[1]
    assert_matches(run(target, kernels, arguments, 0), want)


@pytest.mark.parametrize("target", ["reference", "triton"], indirect=True)
@pytest.mark.parametrize(
    ("heads", "head_size", "dtype", "window"),
    [
        (2, 32, torch.float32, 0),
        (3, 6, torch.float16, 21),
        (7, 128, torch.bfloat16, 0),
        (1, 256, torch.float16, 70),
    ],
)
def test_tiles_of_prompts(target, kernels, heads, head_size, dtype, window):
    batch = Batch(heads, 1, head_size, dtype, window).alone(9).prefill(70, 140).prefill(0, 3).padding()
    arguments = batch.arguments()
    want = expected(target, arguments, window)
    tiles = torch.tensor([(71, 3), (0, 0), (1, MAX_TILE_ROWS), (65, 6)], dtype=torch.int32)
    out = torch.full_like(arguments[0], 7, device=target.device)
    kernels.prefill_attention(*(x.to(target.device) for x in (*arguments[:6], tiles)), out, window)
    want[[0, -1]] = 7
    assert_matches(out.cpu(), want)


@pytest.mark.parametrize("target", ["triton"], indirect=True)
def test_a_tile_reads_each_key_once(target, kernels, monkeypatch):
    if not target.emulated:
        pytest.skip("only the interpreter can count")
    from fastrl_triton import flash

    absorb, blocks = flash.absorb, []
    monkeypatch.setattr(flash, "absorb", lambda *args: blocks.append(args[4].shape[0]) or absorb(*args))
    arguments = Batch(1, 1, 16, torch.float16).prefill(256, 256 + MAX_TILE_ROWS).arguments()
    tiles = torch.tensor([(0, MAX_TILE_ROWS)], dtype=torch.int32)
    kernels.prefill_attention(*arguments[:6], tiles, torch.empty_like(arguments[0]), 0)
    assert (
        sum(int(keys) for keys in blocks) == 256 + MAX_TILE_ROWS
    )  # each once; in groups, four times and more


def test_scores_too_large_to_exponentiate(target, kernels):
    arguments = Batch(2, 1).samples(9, 150, 400).arguments()
    arguments[0] *= 60
    got, want = run(target, kernels, arguments, 0), expected(target, arguments, 0)
    torch.testing.assert_close(got.double(), want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("batch", [Batch(), Batch().padding()], ids=["no rows", "only padding"])
def test_nothing_to_attend_to(target, kernels, batch):
    check(target, kernels, batch)


def test_a_nan_that_is_attended_to_reaches_only_its_own_row(target, kernels):
    arguments = Batch(2, 1).samples(1, 20, 30).arguments()
    arguments[1][arguments[3][0, 1], 0, 2] = torch.nan
    got = run(target, kernels, arguments, 0)
    assert got[0].isnan().all()
    assert_matches(got[1], expected(target, arguments, 0)[1])


def test_results_repeat_exactly(target, kernels):
    arguments = Batch(2, 1).samples(17, 280, 400).arguments()
    assert torch.equal(run(target, kernels, arguments, 0), run(target, kernels, arguments, 0))


def test_cache_offsets_past_32_bits(target, kernels):
    arguments = Batch(2, 1, 64, torch.bfloat16).samples(1, 20, 40).arguments()
    want = expected(target, arguments, 0)
    skipped = 2**31 // (PAGE_SIZE * 64)
    for index in (1, 2):
        used = arguments[index]
        # Memory that is never touched is never committed.
        arguments[index] = used.new_empty((skipped + len(used), *used.shape[1:]), device=target.device)
        arguments[index][skipped:] = used
    arguments[3] += skipped
    assert_matches(run(target, kernels, arguments, 0), want)


def test_a_captured_graph_replays_other_contents(target, kernels):
    if target.device != "cuda" or target.name == "reference":
        pytest.skip("needs a kernel on a GPU")
    arguments = Batch().samples(20, 330, 900).alone(40).arguments()
    held = [x.cuda() for x in arguments]
    out = torch.empty_like(held[0])
    kernels.paged_attention(*held, out, 0)
    for index in (5, 6, 7):  # short rows and no groups at capture
        held[index].zero_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernels.paged_attention(*held, out, 0)
    for tensor, contents in zip(held, arguments, strict=True):
        tensor.copy_(contents)
    graph.replay()
    assert_matches(out.cpu(), expected(target, arguments, 0))


def test_random_batches(target, kernels):
    hypothesis, st = pytest.importorskip("hypothesis"), pytest.importorskip("hypothesis.strategies")
    group = st.tuples(st.integers(0, 5), st.lists(st.integers(1, 70), min_size=1, max_size=3))

    @hypothesis.settings(max_examples=8)
    @hypothesis.given(st.lists(group, max_size=2), st.integers(1, 300), st.sampled_from([0, 5, 40]))
    def conforms(groups, single, window):
        batch = Batch(2, 1, window=window).alone(single)
        for shared, tails in groups:
            batch.samples(shared, *(shared * PAGE_SIZE + tail for tail in tails))
        check(target, kernels, batch)

    conforms()


@pytest.mark.parametrize("lengths", [(1, 20), (300,)], ids=["whole", "split"])
def test_a_scale_and_sinks(target, kernels, lengths):
    arguments = Batch().alone(*lengths).samples(1, 17, 18).padding().arguments()
    q, keys, values, table, sequences, positions, *_ = arguments
    sinks, wanted = torch.tensor([-50.0, 0.0, 3.0, 200.0]), torch.zeros(q.shape, dtype=torch.float64)
    for row in range(len(q) - 1):
        seen = torch.arange(positions[row] + 1)
        place = (table[sequences[row], seen // PAGE_SIZE], slice(None), seen % PAGE_SIZE)
        k, v = (x[place].double().repeat_interleave(2, 1) for x in (keys, values))
        powers = (0.3 * (q[row] * k).sum(2, keepdim=True)).exp()
        wanted[row] = (powers * v).sum(0) / (powers.sum(0) + sinks.double().exp()[:, None])
    out = torch.full_like(q, torch.nan, device=target.device)
    kernels.paged_attention(*(x.to(target.device) for x in arguments), out, 0, 0.3, sinks.to(target.device))
    assert_matches(out.cpu(), wanted)
