// The matrix instructions, with the register layouts of the vendors' manuals. A program that needs them includes this.
//
// Each computes D = A B + D for a whole wave, where A has 16 rows and both have the depth kDepth. A layout gives the
// row and the column of a lane's nth element. Two 16-bit elements share a register, with the first in the low half. The
// order of the additions is not the hardware's.
#pragma once

namespace sim {

struct Cell {
    int row, column;
};

// mma.sync.aligned.m16n8k16.row.col
struct MmaM16N8K16 {
    static constexpr int kLanes = 32, kDepth = 16, kOfA = 8, kOfB = 4, kOfD = 4;
    static Cell a(int lane, int nth) {
        return {(lane >> 2) + (nth & 2) * 4, (lane & 3) * 2 + (nth & 1) + (nth & 4) * 2};
    }
    static Cell b(int lane, int nth) { return {(lane & 3) * 2 + (nth & 1) + (nth & 2) * 4, lane >> 2}; }
    static Cell d(int lane, int nth) { return {(lane >> 2) + (nth & 2) * 4, (lane & 3) * 2 + (nth & 1)}; }
};

// In AMD's, lane n + 16 g has part g of row n of A, and the same part of column n of B.
template <int kWave, int kDeep, int kPart>
struct InParts {
    static constexpr int kLanes = kWave, kDepth = kDeep, kOfA = kPart, kOfB = kPart, kOfD = 256 / kWave;
    static Cell a(int lane, int nth) { return {lane & 15, ((lane >> 4) * kPart + nth) % kDepth}; }
    static Cell b(int lane, int nth) { return {a(lane, nth).column, lane & 15}; }
    static Cell d(int lane, int nth) { return {(lane >> 4) * kOfD + nth, lane & 15}; }
};

// v_wmma_f32_16x16x16 of gfx11, whose two halves of a wave must hold the same operands.
struct WmmaRdna3 : InParts<32, 16, 16> {
    static Cell d(int lane, int nth) { return {nth * 2 + (lane >> 4), lane & 15}; }
};
// v_wmma_f32_16x16x16 of gfx1200 and gfx1201, and v_wmma_f32_16x16x32.
using WmmaRdna4 = InParts<32, 16, 8>;
using WmmaGfx1250 = InParts<32, 32, 16>;
// v_mfma_f32_16x16x16, and gfx908's v_mfma_f32_16x16x8bf16.
template <int kDepth>
using Mfma = InParts<64, kDepth, kDepth / 4>;

// All of a wave's lanes call it with their registers. `Element::widen` makes a float of 16 bits.
template <class Layout, class Element>
__noinline__ void multiply(float* d, const void* a, const void* b) {
    static_assert(Layout::kLanes == warpSize, "the instruction is for another width of wave");
    constexpr int kWaves = 4;
    __shared__ float rows_of_a[kWaves][16][Layout::kDepth], columns_of_b[kWaves][16][Layout::kDepth];
    const int wave = threadIdx.x / warpSize, lane = threadIdx.x % warpSize;
    const auto for_operands = [&](auto visit) {
        for (int nth = 0; nth < Layout::kOfA; ++nth) {
            const Cell cell = Layout::a(lane, nth);
            visit(rows_of_a[wave][cell.row][cell.column], Element::widen(((const unsigned short*)a)[nth]));
        }
        for (int nth = 0; nth < Layout::kOfB; ++nth) {
            const Cell cell = Layout::b(lane, nth);
            visit(columns_of_b[wave][cell.column][cell.row], Element::widen(((const unsigned short*)b)[nth]));
        }
    };
    for_operands([](float& cell, float own) { cell = own; });
    __syncwarp();
    if (Layout::kLanes * Layout::kOfA > 16 * Layout::kDepth) {
        for_operands([](float cell, float own) {
            if (__builtin_memcmp(&cell, &own, sizeof own) != 0) __builtin_trap();
        });
    }
    for (int nth = 0; nth < Layout::kOfD; ++nth) {
        const Cell cell = Layout::d(lane, nth);
        float sum = 0;
        for (int k = 0; k < Layout::kDepth; ++k)
            sum += rows_of_a[wave][cell.row][k] * columns_of_b[wave][cell.column][k];
        d[nth] += sum;
    }
    __syncwarp();
}

}  // namespace sim
