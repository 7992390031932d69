//! Rows times the transpose of a matrix of 16-bit floats, in `f32`.
//!
//! With few rows the time is that of reading the matrix, so it is read once, where it lies, and widened in registers.
//! Only the rows are widened beforehand. Both have the summed index last, so a *tile* of results is a set of dot
//! products, each in one vector. A dot product is cut into *stretches*, whose sums are added in turn.

use std::{array, ptr};

use bytemuck::{Pod, Zeroable};

use super::lanes::{Format, Lanes};

/// The rows of a tile.
const TILE_ROWS: usize = 4;
/// A tile's rows of this many elements stay in the first cache.
const STRETCH: usize = 1024;
/// The matrix rows of which a stretch stays in the second cache, while all rows pass. Every tile's width divides it.
pub const PANEL: usize = 48;
/// Every instruction set's pair of vectors divides it.
const PADDING: usize = 32;

/// One instruction set's code for one element type.
pub struct Kernels {
    pub widen: unsafe fn(*const u16, usize, *mut f32),
    pub multiply: unsafe fn(&Product),
    pub narrow: unsafe fn(&[f32], *mut u16),
    pub weighted_sum: unsafe fn(&[Term], *mut u16, usize),
}

/// A weight and its row.
pub type Term = (f32, *const u16);

/// Its rows are as long as those that it multiplies.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub start: *const u16,
    pub rows: usize,
}

pub struct Product {
    /// Widened, and `stride` apart.
    rows: *const f32,
    count: usize,
    len: usize,
    stride: usize,
    matrix: Matrix,
    /// `[count, matrix.rows]`, which is added to.
    sums: *mut f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

/// One thread's scratch.
#[derive(Default)]
pub struct Room {
    rows: Vec<Line>,
    count: usize,
    len: usize,
    sums: Vec<f32>,
}

impl Room {
    /// # Safety
    /// Each row has `len` elements, and the processor can run the kernels.
    pub unsafe fn load(&mut self, kernels: &Kernels, rows: impl ExactSizeIterator<Item = *mut u16>, len: usize) {
        (self.count, self.len) = (rows.len(), len);
        let lines = self.stride() / 16;
        self.rows.resize(self.rows.len().max(self.count * lines), Line::zeroed());
        for (row, wide) in rows.zip(self.rows.chunks_mut(lines)) {
            // SAFETY: the caller's promise, and the stride has room for the padding.
            unsafe { (kernels.widen)(row, len, wide.as_mut_ptr().cast()) };
        }
    }

    /// The loaded rows' products with each matrix, one after the other.
    ///
    /// # Safety
    /// The matrices can be read, and the kernels are those of the load.
    pub unsafe fn multiply(&mut self, kernels: &Kernels, matrices: &[Matrix]) -> &mut [f32] {
        let (rows, count, len, stride) = (self.rows.as_ptr().cast(), self.count, self.len, self.stride());
        self.sums.clear();
        for &matrix in matrices {
            let first = self.sums.len();
            self.sums.resize(first + count * matrix.rows, 0.0);
            let sums = self.sums[first..].as_mut_ptr();
            // SAFETY: the caller's promise, and the rest is ours.
            unsafe { (kernels.multiply)(&Product { rows, count, len, stride, matrix, sums }) };
        }
        &mut self.sums
    }

    /// One more line keeps the rows from sharing the cache's sets.
    fn stride(&self) -> usize {
        self.len.next_multiple_of(PADDING) + 16
    }
}

/// The first `len` elements at `from`, and then zeros.
#[inline(always)]
unsafe fn padded(from: *const u16, len: usize) -> [u16; PADDING] {
    let mut elements = [0; PADDING];
    // SAFETY: the caller has that many, and they are fewer than a pair of vectors.
    unsafe { ptr::copy_nonoverlapping(from, elements.as_mut_ptr(), len) };
    elements
}

/// Writes whole pairs of vectors, in the order in which the matrix's elements will come.
#[inline(always)]
pub unsafe fn widen<L: Lanes, F: Format>(from: *const u16, len: usize, to: *mut f32) {
    let whole = len - len % (2 * L::COUNT);
    // SAFETY: the caller has `len` elements, room for them with their padding, and the instruction set.
    unsafe {
        for at in (0..whole).step_by(2 * L::COUNT) {
            F::widen::<L>(from.add(at), 0).store(to.add(at));
            F::widen::<L>(from.add(at), 1).store(to.add(at + L::COUNT));
        }
        if whole < len {
            let rest = padded(from.add(whole), len - whole);
            F::widen::<L>(rest.as_ptr(), 0).store(to.add(whole));
            F::widen::<L>(rest.as_ptr(), 1).store(to.add(whole + L::COUNT));
        }
    }
}

/// With tiles that are `C` matrix rows wide.
#[inline(always)]
pub unsafe fn multiply<L: Lanes, F: Format, const C: usize>(product: &Product) {
    let Product { count, len, matrix, .. } = *product;
    // A lone row stays in the first cache, and the matrix is then best read from end to end.
    let panel = if count == 1 { C } else { PANEL };
    for first in (0..matrix.rows).step_by(panel) {
        for from in (0..len).step_by(STRETCH) {
            for row in (0..count).step_by(TILE_ROWS) {
                for column in (first..matrix.rows.min(first + panel)).step_by(C) {
                    // SAFETY: the caller vouches for the product, within which the tile starts.
                    unsafe {
                        match count - row {
                            1 => tile::<L, F, 1, C>(product, row, column, from),
                            2 => tile::<L, F, 2, C>(product, row, column, from),
                            3 => tile::<L, F, 3, C>(product, row, column, from),
                            _ => tile::<L, F, TILE_ROWS, C>(product, row, column, from),
                        }
                    }
                }
            }
        }
    }
}

/// Adds one stretch to a tile of sums.
#[inline(always)]
unsafe fn tile<L: Lanes, F: Format, const R: usize, const C: usize>(
    product: &Product,
    row: usize,
    column: usize,
    from: usize,
) {
    let Product { len, stride, matrix, .. } = *product;
    let stretch = STRETCH.min(len - from);
    let whole = stretch - stretch % (2 * L::COUNT);
    // SAFETY: the caller's promise. Past the matrix's end its last row stands in, and those sums are dropped.
    unsafe {
        let rows: [_; R] = array::from_fn(|nth| product.rows.add((row + nth) * stride + from));
        let columns: [_; C] = array::from_fn(|nth| matrix.start.add((column + nth).min(matrix.rows - 1) * len + from));
        let mut sums = [[L::zero(); C]; R];
        for at in (0..whole).step_by(2 * L::COUNT) {
            for column in columns {
                L::prefetch(column.wrapping_add(C * len + at));
            }
            step::<L, F, R, C>(&mut sums, (rows, at), (columns, at));
        }
        if whole < stretch {
            let rests = columns.map(|column| padded(column.add(whole), stretch - whole));
            step::<L, F, R, C>(&mut sums, (rows, whole), (rests.each_ref().map(|rest| rest.as_ptr()), 0));
        }
        for (nth, sums) in sums.into_iter().enumerate() {
            for (across, sum) in sums.into_iter().enumerate() {
                if column + across < matrix.rows {
                    *product.sums.add((row + nth) * matrix.rows + column + across) += sum.total();
                }
            }
        }
    }
}

/// Adds the products of one pair of vectors. It has no closure, which would lack the caller's instruction set.
#[inline(always)]
unsafe fn step<L: Lanes, F: Format, const R: usize, const C: usize>(
    sums: &mut [[L; C]; R],
    (rows, row_at): ([*const f32; R], usize),
    (columns, column_at): ([*const u16; C], usize),
) {
    // SAFETY: the caller has a pair of vectors at each place, and the instruction set.
    unsafe {
        for half in 0..2 {
            let mut weights = [L::zero(); C];
            for column in 0..C {
                weights[column] = F::widen(columns[column].add(column_at), half);
            }
            for row in 0..R {
                let values = L::load(rows[row].add(row_at + half * L::COUNT));
                for column in 0..C {
                    sums[row][column] = values.multiply_add(weights[column], sums[row][column]);
                }
            }
        }
    }
}

#[inline(always)]
pub unsafe fn narrow<F: Format>(values: &[f32], to: *mut u16) {
    // SAFETY: the caller has room for as many.
    F::narrow(values, unsafe { std::slice::from_raw_parts_mut(to, values.len()) });
}

/// Adds in the order of the terms, with no multiply fused, as a combine does.
#[inline(always)]
pub unsafe fn weighted_sum<F: Format>(terms: &[Term], to: *mut u16, len: usize) {
    const PIECE: usize = 256;
    for first in (0..len).step_by(PIECE) {
        let (mut sums, mut values, piece) = ([0.0; PIECE], [0.0; PIECE], PIECE.min(len - first));
        for &(weight, row) in terms {
            // SAFETY: the caller's rows have `len` elements.
            F::widen_in_order(unsafe { std::slice::from_raw_parts(row.add(first), piece) }, &mut values[..piece]);
            sums.iter_mut().zip(&values).for_each(|(sum, value)| *sum += weight * value);
        }
        // SAFETY: so has its output.
        unsafe { narrow::<F>(&sums[..piece], to.add(first)) };
    }
}
