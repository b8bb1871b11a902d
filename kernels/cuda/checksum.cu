// CRC-32 (IEEE). A CRC is linear, so each thread takes a range and shifts its result into place.
#include "common.cuh"

// Polynomials are reflected: the top bit is the constant term.
DEVICE u32 times_x(u32 value) { return value >> 1 ^ (value & 1 ? 0xEDB88320 : 0); }

DEVICE u32 times(u32 a, u32 b) {
  u32 product = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) product ^= a >> 31 == 1 ? b : 0;
  return product;
}

struct Stretch {
  u64 start;
  u64 end;
};

// One block for each range of bytes.
KERNEL(checksum, 256, const u8* memory, const Stretch* stretches, u32* checksums) {
  // Each byte with 0 to 3 zero bytes after it, and what 2^n zero bytes multiply by.
  __shared__ u32 tables[4][256];
  __shared__ u32 powers[64];
  const Stretch whole = stretches[blockIdx.x];
  const u64 bytes = whole.end - whole.start;
  u32 entry = threadIdx.x;
  for (auto& table : tables) {
    for (u32 bit = 0; bit < 8; ++bit) entry = times_x(entry);
    table[threadIdx.x] = entry;
  }
  if (threadIdx.x == 0) {
    powers[0] = 1U << (31 - 8);
    for (u32 n = 1; bytes >> n != 0; ++n) powers[n] = times(powers[n - 1], powers[n - 1]);
  }
  __syncthreads();

  const u64 share = (bytes / (256 * 16) + 1) * 16;
  const u8* at = memory + whole.start + smaller(bytes, threadIdx.x * share);
  const u8* end = memory + whole.start + smaller(bytes, (threadIdx.x + 1) * share);
  u32 crc = threadIdx.x == 0 ? ~0U : 0;
  while (at < end) {
    if (u64(at) % 16 != 0 || end - at < 16) {
      crc = crc >> 8 ^ tables[0][(crc ^ *at++) & 0xFF];
      continue;
    }
    const Quad quad = *reinterpret_cast<const Quad*>(at);
    for (const u32 word : quad.words) {
      crc ^= word;
      crc = tables[3][crc & 0xFF] ^ tables[2][crc >> 8 & 0xFF] ^ tables[1][crc >> 16 & 0xFF] ^
            tables[0][crc >> 24];
    }
    at += 16;
  }
  const u64 after = memory + whole.end - end;
  for (u32 n = 0; after >> n != 0; ++n) crc = after >> n & 1 ? times(crc, powers[n]) : crc;
  crc = over_block(crc, [](u32 a, u32 b) { return a ^ b; });
  if (threadIdx.x == 0) checksums[blockIdx.x] = ~crc;
}
