//! A toy language model with made-up weights, whole and on the CPU.

pub const VOCABULARY: usize = 64;
pub const POSITIONS: usize = 32;
pub const HIDDEN: usize = 64;
pub const INNER: usize = 256;
const LAYERS: usize = 4;

/// Matrices have a row for each input.
pub struct Model {
    pub tokens: Vec<f32>,
    pub positions: Vec<f32>,
    pub layers: Vec<Layer>,
    pub head: Vec<f32>,
}

/// `x += relu(x * up) * down`
pub struct Layer {
    pub up: Vec<f32>,
    pub down: Vec<f32>,
}

impl Model {
    pub fn new() -> Self {
        let mut state = 1u32;
        let mut matrix = |rows: usize, columns: usize| {
            let next = |_| {
                state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                (state as f32 / u32::MAX as f32 - 0.5) * 4.0 / (rows as f32).sqrt()
            };
            (0..rows * columns).map(next).collect()
        };
        Self {
            tokens: matrix(VOCABULARY, HIDDEN),
            positions: matrix(POSITIONS, HIDDEN),
            layers: (0..LAYERS).map(|_| Layer { up: matrix(HIDDEN, INNER), down: matrix(INNER, HIDDEN) }).collect(),
            head: matrix(HIDDEN, VOCABULARY),
        }
    }

    /// A score for each token that could come next.
    pub fn logits(&self, token: usize, position: usize) -> Vec<f32> {
        let mut x = add(&self.tokens[token * HIDDEN..][..HIDDEN], &self.positions[position * HIDDEN..][..HIDDEN]);
        for layer in &self.layers {
            let inner: Vec<_> = multiply(&x, &layer.up).iter().map(|sum| sum.max(0.0)).collect();
            x = add(&x, &multiply(&inner, &layer.down));
        }
        multiply(&x, &self.head)
    }
}

impl Layer {
    /// One rank's part: some columns of `up`, and the same rows of `down`. The parts' outputs add up to the layer's.
    pub fn shard(&self, rank: usize, size: usize) -> Self {
        let (start, width) = (rank * INNER / size, INNER / size);
        Self {
            up: self.up.chunks(INNER).flat_map(|row| &row[start..][..width]).copied().collect(),
            down: self.down[start * HIDDEN..][..width * HIDDEN].to_vec(),
        }
    }
}

fn add(left: &[f32], right: &[f32]) -> Vec<f32> {
    left.iter().zip(right).map(|(left, right)| left + right).collect()
}

fn multiply(input: &[f32], matrix: &[f32]) -> Vec<f32> {
    let columns = matrix.len() / input.len();
    let column = |column| input.iter().enumerate().map(|(row, value)| value * matrix[row * columns + column]).sum();
    (0..columns).map(column).collect()
}
