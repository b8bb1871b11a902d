// Operations on each token's row. Rows lie along x.
#include "common.cuh"

DEVICE u64 row_start(u32 width) { return u64(blockIdx.x) * width; }

// Copies `width` channels of each head. A `from_stride` of 0 repeats one head.
KERNEL(copy_heads, 256, const float* from, u32 from_width, u32 from_stride, float* to, u32 to_width,
       u32 width, u32 heads) {
  EACH_CHANNEL(item, heads * width) {
    const u32 head = item / width;
    const u32 channel = item % width;
    to[row_start(to_width) + head * (to_width / heads) + channel] =
        from[row_start(from_width) + head * from_stride + channel];
  }
}

KERNEL(gather_rows, 256, const float* from, const u32* rows, float* to, u32 width) {
  EACH_CHANNEL(channel, width) {
    to[row_start(width) + channel] = from[u64(rows[blockIdx.x]) * width + channel];
  }
}

// An `other_stride` of 0 adds the same to every row.
KERNEL(add, 256, float* rows, u32 stride, const float* other, u32 other_stride, u32 width) {
  EACH_CHANNEL(channel, width) {
    rows[row_start(stride) + channel] += other[row_start(other_stride) + channel];
  }
}

KERNEL(mean_streams, 256, const float* streams, u32 count, float* to, u32 to_width, u32 width) {
  EACH_CHANNEL(channel, width) {
    float sum = 0.0F;
    for (u32 nth = 0; nth < count; ++nth)
      sum += streams[row_start(count * width) + nth * width + channel];
    to[row_start(to_width) + channel] = sum / float(count);
  }
}

KERNEL(zero, 256, float* rows, u32 width) {
  EACH_CHANNEL(channel, width) rows[row_start(width) + channel] = 0.0F;
}

// Each head is a row. `gain` may be null, and `to` may be `from`.
KERNEL(rms_norm, 256, const float* from, const float* gain, float eps, float* to, u32 width) {
  from += row_start(width);
  float squares = 0.0F;
  EACH_ITEM(channel, width) squares = fmaf(from[channel], from[channel], squares);
  const float scale = 1.0F / sqrtf(over_block(squares, Sum{}) / float(width) + eps);
  EACH_ITEM(channel, width) {
    to[row_start(width) + channel] = from[channel] * scale * (gain ? gain[channel] : 1.0F);
  }
}

KERNEL(centre, 256, float* rows, u32 width) {
  rows += row_start(width);
  float sum = 0.0F;
  EACH_ITEM(channel, width) sum += rows[channel];
  const float mean = over_block(sum, Sum{}) / float(width);
  EACH_ITEM(channel, width) rows[channel] -= mean;
}

KERNEL(swiglu, 256, float* gates, const float* ups, float limit, u32 width) {
  EACH_CHANNEL(channel, width) {
    // These comparisons let a NaN through.
    const float gate = smaller(gates[row_start(width) + channel], limit);
    const float up = larger(smaller(ups[row_start(width) + channel], limit), -limit);
    gates[row_start(width) + channel] = gate * sigmoid(gate) * up;
  }
}

KERNEL(angles, 256, Step step, const float* frequencies, u32 group_tokens, float* to, u32 pairs) {
  const u32 position = step.tokens[blockIdx.x].position / group_tokens * group_tokens;
  to += row_start(2 * pairs);
  EACH_CHANNEL(pair, pairs) {
    sincosf(float(position) * frequencies[pair], &to[pairs + pair], &to[pair]);
  }
}

KERNEL(rope, 256, float* rows, u32 width, const float* angles, u32 pairs, u32 head_width,
       u32 first_channel, u32 interleaved, float direction) {
  angles += row_start(2 * pairs);
  EACH_CHANNEL(item, width / head_width * pairs) {
    const u32 pair = item % pairs;
    float* head = rows + row_start(width) + item / pairs * head_width + first_channel;
    float& first = head[interleaved ? 2 * pair : pair];
    float& second = head[interleaved ? 2 * pair + 1 : pairs + pair];
    const float cos = angles[pair];
    const float sin = angles[pairs + pair] * direction;
    const float turned = first * cos - second * sin;
    second = first * sin + second * cos;
    first = turned;
  }
}

DEVICE float rounded(float value) { return low_bf16(bf16_pair(value, 0.0F)); }

// Rows cross between GPUs as bf16, since PCIe bounds a step.
KERNEL(narrow, 256, const float* from, u16* to, u32 width) {
  EACH_CHANNEL(channel, width) {
    to[row_start(width) + channel] = u16(bf16_pair(from[row_start(width) + channel], 0.0F));
  }
}

KERNEL(widen, 256, const u16* from, float* to, u32 width) {
  EACH_CHANNEL(channel, width) {
    to[row_start(width) + channel] = low_bf16(from[row_start(width) + channel]);
  }
}

// Adds `count` parts of each row from each rank, in order. One of `wide` and `narrow` is null.
KERNEL(sum_ranks, 256, const u16* parts, u32 ranks, u32 count, float* wide, u16* narrow,
       u32 width) {
  EACH_CHANNEL(channel, width) {
    float sum = 0.0F;
    for (u64 rank = 0; rank < ranks; ++rank) {
      const u16* own = parts + (rank * gridDim.x + blockIdx.x) * count * width + channel;
      for (u32 part = 0; part < count; ++part) sum += low_bf16(own[part * width]);
    }
    if (wide) wide[row_start(width) + channel] = rounded(sum);
    if (narrow) narrow[row_start(width) + channel] = u16(bf16_pair(sum, 0.0F));
  }
}

// The same for a GPU that has all the parts.
KERNEL(add_parts, 256, const float* parts, u32 count, float* to, u32 width) {
  EACH_CHANNEL(channel, width) {
    const float* own = parts + row_start(count * width) + channel;
    float sum = 0.0F;
    for (u32 part = 0; part < count; ++part) sum += rounded(own[part * width]);
    to[row_start(width) + channel] = count == 1 ? own[0] : rounded(sum);
  }
}
