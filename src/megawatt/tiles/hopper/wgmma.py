"""Warpgroup matmuls (wgmma), and the register layouts of their operands and accumulators."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma


@gluon.constexpr_function
def accumulator_layout(cols):
    """Returns the layout of a wgmma's [64, cols] accumulator."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, cols, 16])


@gluon.constexpr_function
def operand_layout(cols):
    """Returns the register layout of the A operand of a wgmma whose result is [64, cols]."""
    return gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, 16]), 2)


@gluon.jit
def accumulator(COLS: gl.constexpr):
    return gl.zeros([64, COLS], gl.float32, accumulator_layout(COLS))


@gluon.jit
def issue_wgmma(a, b):
    """Issues [64, K] @ [K, N] -> [64, N] into a new accumulator, without waiting for it."""
    return warpgroup_mma(a, b, accumulator(b.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def as_rows_of(tile, values):
    """Gives one value for each row the layout that broadcasts over `tile`. No data moves."""
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def thread_sums(tile):
    """Returns [64, 4]: each row's partial sum within each of the four threads that hold it."""
    return gl.sum(gl.sum(tile.reshape([64, tile.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def pack_pairs(tile, DTYPE: gl.constexpr):
    """Converts to 16 bits, two values to a register. A loop that carries them unpacked repacks them every iteration."""
    even, odd = tile.reshape([64, tile.shape[1] // 2, 2]).split()
    PAIR: gl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    return gl.inline_asm_elementwise(f"cvt.rn.{PAIR}.f32 $0, $2, $1;", "=r,f,f", [even, odd], gl.int32, False, 1)


@gluon.jit
def as_operand(pairs, DTYPE: gl.constexpr, COLS: gl.constexpr):
    """Turns the result of `pack_pairs` into the A operand of a wgmma whose result is [64, COLS], at no cost."""
    even, odd = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.int16, gl.int16), True, 1)
    tile = gl.join(even, odd).to(DTYPE, bitcast=True).reshape([64, 2 * pairs.shape[1]])
    return gl.convert_layout(tile, operand_layout(COLS), assert_trivial=True)


@gluon.constexpr_function
def _scaling_code(count):
    # Operands: `count` results, the same as inputs, then their factors. Elements 0 and 2 are in a thread's two rows.
    multiplies = " ".join(f"mul.f32 ${index}, ${index}, ${2 * count + index};" for index in range(count))
    return f"""{{
        .reg .pred moved;
        setp.neu.f32 moved, ${2 * count}, 1.0;
        setp.neu.or.f32 moved, ${2 * count + 2}, 1.0, moved;
        vote.sync.any.pred moved, moved, -1;
        @!moved bra.uni DONE;
        {multiplies}
        DONE:
    }}"""


@gluon.constexpr_function
def _scaling_constraints(count):
    return ",".join(["=f"] * count + [str(index) for index in range(count)] + ["f"] * count)


@gluon.jit
def scale_rows(acc, factors):
    """Multiplies each row by its factor. A warp whose factors are all 1 skips the work.

    It is PTX because Gluon can branch only for a whole partition.
    """
    COUNT: gl.constexpr = acc.shape[1] // 2
    operands = [acc, as_rows_of(acc, factors)]
    return gl.inline_asm_elementwise(
        _scaling_code(COUNT), _scaling_constraints(COUNT), operands, gl.float32, False, COUNT
    )
