"""Each asynchronous bug beside the correct kernel that it is made from, by one change."""

import numpy as np
import pytest
from emulator_support import from_ptx, run, sass
from numpy.testing import assert_array_equal
from support import refusal

import cubinery
from cubinery.profile import profile
from cubinery.selftest.trials import copies, products
from cubinery.selftest.trials.frame import WAIT, kernel, vector

COUNTED = "mbarrier::complete_tx::bytes"
FENCE = "fence.proxy.async;"
COMMIT_AND_WAIT = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
TRIALS = {
    "load": lambda: copies.tiled_load("sm_90a", "float32", (13, 48), (8, 32), (9, 32), 128),
    "store": lambda: copies.tiled_store("sm_90a", "float32", (13, 48), (8, 32), (9, 32), 128),
    "wgmma": lambda: products.wgmma("f32.f16.f16", 16),
    "tcgen05": lambda: products.tcgen05("sm_100a", "f32.f16.f16", 128, 32),
}
LATE_SET_UP = "setp.eq.u32 p, i, 96; @p mbarrier.init.shared.b64 [bar], 1;"
UNFENCED = "bar.sync 0;\n", "bar.sync 0; @first st.shared.u32 [t], i; bar.sync 0;\n"
OVERWRITE = "st.shared.u32 [t], i;"
BUGS = {
    "a tile read before it lands": ("load", WAIT, "", "a write that may not have landed", "UTMALDG", "LDS"),
    "the wrong parity": (
        "load",
        "[bar], 0; @!p",
        "[bar], 1; @!p",
        "a phase of parity 1 to end",
        "in phase 1, of parity 1",
    ),
    "too many bytes": ("load", "[bar], 1024;", "[bar], 2048;", "deadlock", "0 of 1 arrivals and 1,024 bytes pending"),
    "too few bytes": ("load", "[bar], 1024;", "[bar], 512;", "deadlock", "512 more bytes than expected"),
    "too many arrivals": ("load", "@first mbarrier.arrive.", "mbarrier.arrive.", "more arrivals than expected"),
    "no set-up": ("load", "@first mbarrier.init.shared.b64 [bar], 1;", "", "no mbarrier is set up"),
    "no barrier after the set-up": ("load", "bar.sync 0;\n", f"bar.sync 0; {LATE_SET_UP}\n", "race", "SYNCS.EXCH"),
    "a misaligned tile": ("load", "[t], [map", "[t + 16], [map", "use a multiple of 128"),
    "a misaligned box": ("load", "{32, 9}", "{33, 9}", "multiples of 16"),
    "a map of another rank": (
        "store",
        "2d.global.shared::cta.bulk_group [map, {32, 9}]",
        "1d.global.shared::cta.bulk_group [map, {32}]",
        "rank 1",
    ),
    "a store before the tensor": ("store", "{32, 9}", "{32, -1}", "must not be negative"),
    "no fence before a store": ("store", *UNFENCED, "missing proxy fence", "UTMASTG", "STS"),
    "a source that is reused": ("store", COMMIT_AND_WAIT, f"@first {OVERWRITE} {COMMIT_AND_WAIT}", "commit its group"),
    "a wait that is too weak": (
        "store",
        "wait_group 0;",
        f"wait_group 1; @first {OVERWRITE}",
        "a read that may be under way",
    ),
    "no fence before a product": ("wgmma", *UNFENCED, "missing proxy fence", "HGMMA"),
    "a stage that is refilled": (
        "wgmma",
        "wgmma.wait_group",
        f"@first {OVERWRITE} wgmma.wait_group",
        "wait for the product",
        "HGMMA",
    ),
    "a warp that stays away": (
        "wgmma",
        "wgmma.fence",
        "setp.lt.u32 p, i, 32; @p ret; wgmma.fence",
        "the rest of the warpgroup",
    ),
    "sums that are read early": ("tcgen05", WAIT, "bar.sync 0;", "tensor memory", "UTCHMMA", "LDTM"),
    "no wait for a store": ("tcgen05", "tcgen05.wait::st.sync.aligned;", "", "wait for the store first", "STTM"),
    "columns that are kept": (
        "tcgen05",
        "@p tcgen05.dealloc.cta_group::1.sync.aligned.b32 j, 128;",
        "",
        "exits with tensor memory",
        "UTCATOMSWS",
    ),
    "too few columns": ("tcgen05", "[base], 128", "[base], 64", "are not all allocated"),
    "another warp's lanes": (
        "tcgen05",
        "and.b32 r158, i, 96;",
        "mov.b32 r158, 32;",
        "cannot reach tensor memory from lane 32",
    ),
}


def outcome(trial, cubin, **checks):
    device = cubinery.device("emulator", **{"races": True} | checks)
    return trial.run(device.load(cubin)["k"], device)


def target_of(trial):
    return trial.ptx.split()[3]


@pytest.mark.parametrize("name", BUGS)
def test_bug(name):
    which, old, new, *wanted = BUGS[name]
    trial = TRIALS[which]()
    assert old in trial.ptx
    text = refusal(outcome, trial, from_ptx(trial.ptx.replace(old, new), target_of(trial)))
    assert all(each in text for each in wanted), text


def without(trial, mnemonic):
    source = cubinery.disassemble(from_ptx(trial.ptx, target_of(trial)))
    return "\n".join(
        f"{line.split('*/')[0]}*/ NOP ;" if f" {mnemonic}" in line else line for line in source.splitlines()
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("which", "mnemonic", "check", "wanted"),
    [
        ("load", "SYNCS.PHASECHK", "unmatched", "never waits on an mbarrier"),
        ("load", "SYNCS.ARRIVE", "unmatched", "never tells an mbarrier to expect bytes"),
        ("store", "FENCE.VIEW", "missing-fence", "no proxy fence follows the STS"),
        ("wgmma", "FENCE.VIEW", "missing-fence", "no proxy fence follows the STS"),
        ("wgmma", "WARPGROUP.ARRIVE", "unmatched", "WARPGROUP.ARRIVE"),
        ("wgmma", "WARPGROUP.DEPBAR", "pending-mma", "may not have written"),
        ("tcgen05", "UTCBAR", "unmatched", "never commits it"),
        ("tcgen05", "UTCATOMSWS.AND", "unmatched", "never frees tensor memory"),
    ],
)
def test_what_the_static_checker_proves(which, mnemonic, check, wanted):
    found = cubinery.check(without(TRIALS[which](), mnemonic))
    assert any(each.check == check and wanted in each.message for each in found), found


@pytest.mark.filterwarnings("ignore")
def test_sums_that_are_read_before_their_wait_stop_the_emulator_by_default():
    trial = TRIALS["wgmma"]()
    text = refusal(outcome, trial, cubinery.assemble(without(trial, "WARPGROUP.DEPBAR")), races=False)
    assert "wait for it with WARPGROUP.DEPBAR" in text and "HGMMA" in text


def launch(body, target="sm_90a", image=1024, blocks=1, threads=128, registers=1, checks=None, edit=str, **options):
    """The image and the first register, of kernels in which all the blocks write the same."""
    device = cubinery.device("emulator", **{"races": True} | (checks or {}))
    cubin = from_ptx(edit(kernel(target, body, image, registers, threads)), target)
    data, words = np.arange(max(image // 4, 256), dtype=np.uint32), np.zeros((registers, threads), np.uint32)
    device.load(cubin)["k"].launch(blocks, threads, bytes(128), data, words, **options)
    return data, words


def test_bulk_copies_and_reductions():
    data, _ = launch(f"""@first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 80;
    @first cp.async.bulk.shared::cluster.global.{COUNTED} [t], [image + 512], 64, [bar];
    @first cp.reduce.async.bulk.shared::cluster.shared::cta.{COUNTED}.add.u32 [t + 64], [t + 400], 16, [bar]; {WAIT}
    @first cp.reduce.async.bulk.global.shared::cta.bulk_group.max.u32 [image + 768], [t + 1008], 16; {COMMIT_AND_WAIT}
    bar.sync 0; ld.global.u32 r0, [image + 768]; st.shared.u32 [t + 80], r0;""")
    assert data[:22].tolist() == [*range(128, 144), 116, 118, 120, 122, 252, 21]


@pytest.mark.parametrize(
    "arrival",
    [
        "cp.async.mbarrier.arrive.noinc.shared.b64 [bar];",
        "cp.async.mbarrier.arrive.shared.b64 [bar]; mbarrier.arrive.shared.b64 _, [bar];",
    ],
)
def test_copies_that_arrive_on_an_mbarrier(arrival):
    body = """shl.b32 j, i, 2; add.u32 at, t, j; cvt.u64.u32 x, j; add.u64 x, x, image;
    cp.async.ca.shared.global [at], [x + 512], 4; {} xor.b32 at, at, 508; ld.shared.u32 r0, [at];"""
    edit = {"edit": lambda text: text.replace("[bar], 1;", "[bar], 128;")}
    assert_array_equal(launch(body.format(f"{arrival} {WAIT}"), **edit)[1][0], range(255, 127, -1))
    plain = f"mbarrier.arrive.shared.b64 _, [bar]; {WAIT}"
    assert "race with a copy" in refusal(launch, body.format(plain), **edit)


def test_the_state_of_an_mbarrier():
    body = """mbarrier.arrive.noComplete.shared.b64 x, [bar], 2; mbarrier.pending_count.b64 r0, x;
    mbarrier.test_wait.shared.b64 p, [bar], x; selp.u32 r1, 1, 0, p; bar.sync 0;
    mbarrier.arrive_drop.shared.b64 x, [bar]; bar.sync 0; mbarrier.test_wait.shared.b64 p, [bar], x;
    selp.u32 r2, 1, 0, p; @first mbarrier.arrive.noComplete.shared.b64 x, [bar], 1; mbarrier.pending_count.b64 r3, x;"""
    _, words = launch(
        body, threads=32, registers=4, edit=lambda text: text.replace("[bar], 1; fence", "[bar], 96; fence")
    )
    assert words[:3].tolist() == [list(range(96, 32, -2)), [0] * 32, [1] * 32] and words[3, 0] == 64


CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
EXCHANGE = """mov.u32 r1, %cluster_ctarank; mov.u32 r2, %cluster_nctarank; add.u32 r3, r1, 1; rem.u32 r3, r3, r2;
mov.u32 r4, %clusterid.y; mov.u32 r5, %cluster_ctaid.x; mad.lo.u32 r4, r4, 10, r5; st.shared.u32 [t], r4; {}
mapa.shared::cluster.u32 at, t, r3; ld.shared::cluster.u32 r0, [at];
mov.u32 r6, %ctaid.x; mov.u32 r7, %ctaid.y; mad.lo.u32 r6, r7, 3, r6; mul.wide.u32 x, r6, 4; add.u64 x, x, image;
st.global.u32 [x], r0; {}"""


def test_distributed_shared_memory():
    shape = {"image": 0, "blocks": (3, 4), "cluster": (3, 2)}
    data, _ = launch(EXCHANGE.format(CLUSTER_SYNC, CLUSTER_SYNC), **shape)
    assert data[:12].tolist() == [1, 2, 0] * 2 + [11, 12, 10] * 2
    assert "of block (0, 0, 0)" in refusal(launch, EXCHANGE.format("bar.sync 0;", CLUSTER_SYNC), **shape)
    assert "has exited" in refusal(launch, EXCHANGE.format(CLUSTER_SYNC, ""), checks={"races": False}, **shape)
    assert "may still be using" in refusal(launch, EXCHANGE.format(CLUSTER_SYNC, ""), **shape)
    text = refusal(launch, EXCHANGE.format("barrier.cluster.wait;", ""), **shape)
    assert "every thread of the cluster" in text and "in block (2, 1, 0), 128 threads" in text


def test_remote_stores_and_reductions():
    body = f"""{CLUSTER_SYNC} mov.u32 r1, %cluster_ctarank; xor.b32 r1, r1, 1; mapa.shared::cluster.u32 at, t, r1;
    mapa.shared::cluster.u32 j, bar, r1; @first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 520; mov.u32 r2, 7;
    @first st.async.shared::cluster.{COUNTED}.v2.b32 [at], {{r2, r2}}, [j];
    red.async.relaxed.cluster.shared::cluster.{COUNTED}.add.u32 [at + 8], i, [j]; {WAIT} {CLUSTER_SYNC}"""
    assert launch(body, blocks=2, cluster=2)[0][:4].tolist() == [7, 7, 2 + sum(range(128)), 3]


def test_a_cluster_takes_the_work_of_those_that_have_not_started():
    body = f"""mov.u32 r1, %ctaid.x; mov.u32 r2, 0; {{ .reg .b128 answer;
    more: mul.wide.u32 x, r1, 4; add.u64 x, x, image; mov.u32 r3, %ctaid.x; @first st.global.u32 [x], r3; bar.sync 0;
    @first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 16;
    @first clusterlaunchcontrol.try_cancel.async.shared::cta.{COUNTED}.b128 [t], [bar];
    {WAIT.replace("[bar], 0", "[bar], r2")} xor.b32 r2, r2, 1; ld.shared.b128 answer, [t];
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer; @!p ret;
    clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 r1, answer; bra more; }}"""
    assert launch(body, "sm_100a", 16, 5)[0][:6].tolist() == [0] * 5 + [5]


def test_a_changed_tensor_map_must_be_acquired():
    trial = copies.tiled_store("sm_90a", "float32", (8, 32), (8, 32), (0, 0))
    store = "@first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [words, {0, 0}], [t];"
    body = f"""{store} {COMMIT_AND_WAIT} @first tensormap.replace.tile.global_address.global.b1024.b64 [words], image;
    fence.proxy.tensormap::generic.release.gpu; FENCE {store} {COMMIT_AND_WAIT} ret;"""

    def copied(fence):
        device = cubinery.device("emulator", races=True)
        first, image = device.zeros((8, 32), np.uint32), np.arange(256, dtype=np.uint32)
        table = np.frombuffer(bytes(device.tensor_map(first, (8, 32))), np.uint8).copy()
        ptx = kernel(target_of(trial), body.replace("FENCE", fence), 1024)
        device.load(from_ptx(ptx, "sm_90a"))["k"].launch(1, 128, bytes(128), image, table)
        return first.read().ravel()

    assert_array_equal(copied("@first fence.proxy.tensormap::generic.acquire.gpu [words], 128;"), range(256))
    assert "has changed since TMA last read it" in refusal(copied, "")


@pytest.mark.parametrize(
    ("shape", "count", "place"),
    [
        ("16x64b.x2", 2, lambda thread, at: (thread // 4 + 8 * (thread & 1), (thread >> 1 & 1) + 2 * at)),
        ("16x128b.x2", 4, lambda thread, at: (thread // 4 + 8 * (at & 1), thread % 4 + 4 * (at >> 1))),
        ("16x256b.x2", 8, lambda thread, at: (thread // 4 + 4 * (at & 2), 2 * (thread % 4) + (at & 1) + 2 * (at & 4))),
        ("16x32bx2.x2", 2, lambda thread, at: (thread % 16, at + 5 * (thread // 16))),
    ],
)
def test_the_shapes_of_tensor_memory(shape, count, place):
    """Shared memory has rows of 8 words, in tiles of 8 x 4, and is copied to columns 0 to 7 and again to 8 to 15."""
    body = f""".shared .b32 base; setp.lt.u32 p, i, 32;
    @p tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [base], 32; bar.sync 0; ld.shared.u32 j, [base];
    shr.u32 at, t, 4; cvt.u64.u32 x, at; or.b64 x, x, {1 << 46 | 16 << 32 | 8 << 16};
    @first tcgen05.cp.cta_group::1.128x256b [j], x; @first tcgen05.cp.cta_group::1.128x256b [j + 8], x;
    @first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bar]; {WAIT}
    and.b32 at, i, 96; add.u32 at, at, 16; shl.b32 at, at, 16; add.u32 at, at, j;
    tcgen05.ld.sync.aligned.{shape}.b32 {vector(0, count)}, [at]{", 5" if "bx2" in shape else ""};
    tcgen05.wait::ld.sync.aligned; bar.sync 0; setp.lt.u32 p, i, 32;
    @p tcgen05.dealloc.cta_group::1.sync.aligned.b32 j, 32;"""
    cells, (at, thread) = np.arange(1024).reshape(16, 2, 8, 4).swapaxes(1, 2).reshape(128, 8), np.indices((count, 128))
    lane, column = place(thread % 32, at)
    assert_array_equal(launch(body, "sm_100a", 4096, registers=count)[1], cells[(thread & 96) + 16 + lane, column % 8])


@pytest.mark.parametrize(
    ("lowered", "wanted"), [(24, None), (32, "waiting for 8 more registers, of which the block has 0")]
)
def test_warps_trade_registers(lowered, wanted):
    source = f""".target sm_90a\n.kernel k\n.registers 32
    S2R R0, SR_TID.X; ISETP.LT.AND P0, PT, R0, 0x80, PT; @P0 BRA more; USETMAXREG.DEALLOC.CTAPOOL {lowered}; EXIT
    more: USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 40; PLOP3.LUT P0, PT, PT, PT, UP0, 0x80, 0x0; @!P0 BRA more
    MOV R37, RZ; EXIT\n.end""".replace(";", "\n")  # fmt: skip
    function = cubinery.device("emulator").load(cubinery.assemble(source))["k"]
    assert wanted in refusal(function.launch, 1, 256) if wanted else function.launch(1, 256) is None


GRID_SYNC = """bar.sync 0; mov.u32 r8, %envreg1; mov.u32 r9, %envreg2; mov.b64 y, {r9, r8}; setp.eq.u64 p, y, 0;
@p trap; @!first bra passed; atom.add.release.gpu.u32 r8, [y + 4], 1; mov.u32 r9, %nctaid.x;
spin: ld.acquire.gpu.u32 r8, [y + 4]; setp.lt.u32 p, r8, r9; @p bra spin; passed: bar.sync 0;"""
MIRROR = """mov.u32 r1, %ctaid.x; mul.wide.u32 x, r1, 4; add.u64 y, image, x; @first st.global.u32 [y + 256], r1; {}
sub.u64 y, image, x; @first ld.global.u32 r2, [y + 276]; add.u64 y, image, x; @first st.global.u32 [y], r2;"""


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
def test_a_cooperative_launch(target):
    shape = {"target": target, "image": 0, "blocks": 6, "registers": 0, "checks": {"global_races": True}}
    assert launch(MIRROR.format(GRID_SYNC), cooperative=True, **shape)[0][:6].tolist() == [5, 4, 3, 2, 1, 0]
    assert "trapped" in refusal(launch, MIRROR.format(GRID_SYNC), **shape)
    text = refusal(launch, MIRROR.format(""), **shape)
    assert "of global memory" in text and "warp 0 of block (2, 0, 0)" in text
    assert "holds" in refusal(launch, MIRROR.format(GRID_SYNC), cooperative=True, **shape | {"blocks": 9999})


def test_the_threads_of_one_warp_race_until_they_meet():
    text = """ISETP.EQ.AND P0, PT, R0, RZ, PT; @P0 BRA writer; {0}; LDS R4, [RZ]; EXIT
    writer:\nSTS [RZ], R2; {0}; EXIT"""
    text = text.replace("LDS", "[B------:R-:W0:Y:S15] LDS").replace("; EXIT\n", "; YIELD; EXIT\n", 1)
    run(sass(text.format("WARPSYNC 0xffffffff")), races=True)
    assert "of the same warp reads there" in refusal(run, sass(text.format("NOP")), races=True)


def test_a_uniform_branch_is_taken_only_by_all():
    text = "ISETP.LT.AND P0, PT, R0, 0x28, PT; MOV R4, 0x1; @P0 BRA.U over; MOV R4, 0x2\nover:\nSTG.E [R2.64], R4; EXIT"
    assert run(sass(text), 64).tolist() == [1] * 32 + [2] * 32


def test_a_warp_that_waits_for_its_own_copies_does_not_lap_the_others():
    load = f"""@first mbarrier.arrive.expect_tx.shared.b64 _, [bar], 16;
    @first cp.async.bulk.shared::cluster.global.{COUNTED} [t], [image + 512], 16, [bar];"""
    body = "".join(load + WAIT.replace("[bar], 0", f"[bar], {at % 2}") for at in range(6))
    assert launch(body, checks={"races": False})[0][:4].tolist() == [128, 129, 130, 131]


def test_a_poll_that_passed_before_sees_that_its_mbarrier_is_gone():
    body = f"@first mbarrier.arrive.shared.b64 _, [bar]; {WAIT} bar.sync 0; GONE bar.sync 0; {WAIT}"
    launch(body.replace("GONE", ""), checks={"races": False})
    gone = body.replace("GONE", "@first mbarrier.inval.shared.b64 [bar];")
    assert "no mbarrier is set up" in refusal(launch, gone, checks={"races": False})


def test_each_thread_polls_with_its_own_parity():
    body = """@first mbarrier.arrive.shared.b64 _, [bar]; bar.sync 0; and.b32 j, i, 1;
    mbarrier.test_wait.parity.shared.b64 p, [bar], j; selp.u32 r0, 1, 0, p;"""
    assert launch(body, checks={"races": False})[1].tolist() == [[1, 0] * 64]


@pytest.mark.parametrize("steps", [3, 12])
def test_a_repeated_product_follows_its_descriptors_and_its_predicate(steps):
    """B goes round `steps` places. The sums start afresh in round 20, with descriptors that were used before."""
    body = f"""and.b32 at, t, 0x3ffff; shr.u32 at, at, 4; mov.u32 j, 0;
    more: cvt.u64.u32 x, at; add.u64 x, x, {16 << 32 | 8 << 16}; rem.u32 r9, j, {steps}; mad.wide.u32 y, r9, 16, x;
    setp.ne.u32 p, j, 20; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {vector(0, 4)}, x, y, p, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    add.u32 j, j, 1; setp.lt.u32 p, j, 50; @p bra more;"""
    image = np.random.default_rng(0).integers(-4, 5, (16, 2, 8, 8)).astype(np.float16)
    words, device = np.zeros((4, 128), np.float32), cubinery.device("emulator")
    device.load(from_ptx(kernel("sm_90a", body, image.nbytes, 4), "sm_90a"))["k"].launch(
        1, 128, bytes(128), image, words
    )
    tiles = image.swapaxes(1, 2).reshape(16, 8, 16).astype(np.float32)
    wanted = tiles[:8].reshape(64, 16) @ sum(tiles[at % steps] for at in range(20, 50)).T
    assert_array_equal(words, wanted.reshape(4, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, 128))


def test_a_copy_from_a_wild_pointer_is_a_fault_under_the_profiler_too():
    moves = "".join(f"UMOV UR{4 + at}, {each:#x}\n" for at, each in enumerate((0x400, 0x800, 0, 0xCDCDCDCD, 1)))
    cubin = cubinery.assemble(f".shared tile, u8[2048]\n{moves}UBLKCP.S.G [UR4], [UR6], UR8\nEXIT", "sm_90a")
    assert "UBLKCP" in refusal(profile, cubin, grid=1, block=32, arguments=[])
