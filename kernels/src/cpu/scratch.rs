use bytemuck::{Pod, Zeroable};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Working memory that grows to the largest need seen, so that a warm step allocates nothing.
#[derive(Default)]
pub struct Scratch(Vec<CacheLine>);

impl Scratch {
    /// Disjoint aligned slices of the given lengths. They hold stale data.
    #[inline(always)]
    pub fn carve<T: Pod, const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [T]; N] {
        let lines = |len: usize| (len * size_of::<T>()).div_ceil(size_of::<CacheLine>());
        let needed = lengths.map(lines).iter().sum();
        if self.0.len() < needed {
            self.0.resize(needed, CacheLine::zeroed());
        }
        let mut rest = &mut self.0[..];
        lengths.map(|len| {
            let (piece, after) = std::mem::take(&mut rest).split_at_mut(lines(len));
            rest = after;
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(piece);
            bytemuck::cast_slice_mut(&mut bytes[..len * size_of::<T>()])
        })
    }
}
