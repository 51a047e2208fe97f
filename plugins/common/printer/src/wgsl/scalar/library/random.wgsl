// Random numbers from Philox4x32-10. Each element is made from the words at its own position, as on the CPU.

struct s_Stream {
    key: u64,
    offset: u64,
}

fn s_halves(bits: u64) -> vec2<u32> {
    return vec2(u32(bits), u32(bits >> 32u));
}

fn s_joined(halves: vec2<u32>) -> u64 {
    return u64(halves.x) | (u64(halves.y) << 32u);
}

// Four words of the stream.
fn s_block(stream: s_Stream, number: u32) -> vec4<u32> {
    var block = vec4(number, 0u, s_halves(stream.offset));
    var key = s_halves(stream.key);
    for (var done = 0; done < 10; done++) {
        let first = s_halves(u64(block.x) * 0xd2511f53);
        let second = s_halves(u64(block.z) * 0xcd9e8d57);
        block = vec4(second.y ^ block.y ^ key.x, second.x, first.y ^ block.w ^ key.y, first.x);
        key += vec2(0x9e3779b9u, 0xbb67ae85u);
    }
    return block;
}

fn s_word_pair(stream: s_Stream, number: u32) -> vec2<u32> {
    let block = s_block(stream, number / 2u);
    return select(block.xy, block.zw, number % 2u == 1u);
}

fn s_word(stream: s_Stream, number: u32) -> u32 {
    let pair = s_word_pair(stream, number / 2u);
    return select(pair.x, pair.y, number % 2u == 1u);
}

fn s_unit(word: u32) -> f32 {
    return f32(i32(word >> 8u)) * 0x1p-24f;
}

// Cutting it down to the digits of its dtype, instead of rounding, keeps it below 1.
fn s_uniform(stream: s_Stream, position: u32, digits: u32) -> f32 {
    return s_from_bits_f32(bitcast<u32>(s_unit(s_word(stream, position))) & (~0u << (24u - digits)));
}

fn s_uniform_f64(stream: s_Stream, position: u32) -> u64 {
    return s_packed_f64(s_joined(s_word_pair(stream, position)) >> 11u, -53);
}

// By the Box-Muller transform: two neighbours are the cosine and the sine of one point.
fn s_normal(stream: s_Stream, position: u32) -> f32 {
    let words = s_word_pair(stream, position / 2u);
    let radius = sqrt(-2.0 * s_log((f32(words.x) + 0.5) * 0x1p-32f));
    return radius * s_turned_sine(s_angle(s_unit(words.y) * (2.0 * s_PI)), 1u - position % 2u);
}

// One of `count` integers from `low` up, by scaling a fraction of 128 bits.
fn s_random_integer(stream: s_Stream, position: u32, low: u64, count: u64) -> i64 {
    let block = s_block(stream, position);
    let leading = s_joined(block.xy);
    let carries = s_high_product(s_joined(block.zw), count) > ~(leading * count);
    return bitcast<i64>(low + s_high_product(leading, count) + u64(u32(carries)));
}
