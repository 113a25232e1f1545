"""Products of one warpgroup, and the registers that they read and write."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma


@gluon.constexpr_function
def accumulator_layout(cols):
    """Of a [64, cols] product."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, cols, 16])


@gluon.constexpr_function
def operand_layout(cols):
    """Of the left operand of a [64, cols] product."""
    return gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, 16]), 2)


@gluon.jit
def accumulator(COLS: gl.constexpr):
    return gl.zeros([64, COLS], gl.float32, accumulator_layout(COLS))


@gluon.jit
def start_product(a, b):
    return warpgroup_mma(a, b, accumulator(b.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def as_rows_of(tile, values):
    """One value for each row, laid to broadcast over `tile`. No data moves."""
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def thread_sums(tile):
    """[64, 4]: each row's sum within each of the four threads that hold it."""
    return gl.sum(gl.sum(tile.reshape([64, tile.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def pack_pairs(tile, DTYPE: gl.constexpr):
    """16-bit values, two to a register. A loop that carries them singly packs them again in every turn."""
    even, odd = tile.reshape([64, tile.shape[1] // 2, 2]).split()
    PAIR: gl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
    return gl.inline_asm_elementwise(f"cvt.rn.{PAIR}.f32 $0, $2, $1;", "=r,f,f", [even, odd], gl.int32, False, 1)


@gluon.jit
def as_operand(pairs, DTYPE: gl.constexpr, COLS: gl.constexpr):
    """Undoes `pack_pairs`, at no cost, for a [64, COLS] product."""
    even, odd = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.int16, gl.int16), True, 1)
    tile = gl.join(even, odd).to(DTYPE, bitcast=True).reshape([64, 2 * pairs.shape[1]])
    return gl.convert_layout(tile, operand_layout(COLS), assert_trivial=True)


@gluon.constexpr_function
def _scaling_code(count):
    # Operands: `count` results, the same as inputs, then their factors. Elements 0 and 2 are in a thread's two rows.
    products = " ".join(f"mul.f32 ${index}, ${index}, ${2 * count + index};" for index in range(count))
    return f"""{{
        .reg .pred moved;
        setp.neu.f32 moved, ${2 * count}, 1.0;
        setp.neu.or.f32 moved, ${2 * count + 2}, 1.0, moved;
        vote.sync.any.pred moved, moved, -1;
        @!moved bra.uni DONE;
        {products}
        DONE:
    }}"""


@gluon.constexpr_function
def _scaling_constraints(count):
    return ",".join(["=f"] * count + [str(index) for index in range(count)] + ["f"] * count)


@gluon.jit
def scale_rows(acc, factors):
    """A warp whose factors are all 1 skips the work. Gluon itself can branch only for a whole role."""
    COUNT: gl.constexpr = acc.shape[1] // 2
    operands = [acc, as_rows_of(acc, factors)]
    return gl.inline_asm_elementwise(
        _scaling_code(COUNT), _scaling_constraints(COUNT), operands, gl.float32, False, COUNT
    )
