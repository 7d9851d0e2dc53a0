// Conversions whose rounding GLSL leaves to the device, or which need no device feature when done on bits.

uint high_word_f32(float x) {
    return floatBitsToUint(x);
}

uint high_word_f64(double x) {
    return unpackDouble2x32(x).y;
}

float with_high_word_f32(float x, uint word) {
    return uintBitsToFloat(word);
}

double with_high_word_f64(double x, uint word) {
    return packDouble2x32(uvec2(unpackDouble2x32(x).x, word));
}

// `bits` without its lowest `count`, from 1 to 31, rounded to nearest even.
uint rounded_shift(uint bits, uint count) {
    return (bits + (1u << (count - 1u)) - 1u + (bits >> count & 1u)) >> count;
}

float from_float16(uint bits) {
    uint rest = bits & 0x7fffu;
    uint word = (rest << 13) + (rest >= 0x7c00u ? 0x70000000u : 0x38000000u);
    if (rest < 0x400u) word = floatBitsToUint(float(rest) / 16777216.0);
    return uintBitsToFloat(word | (bits & 0x8000u) << 16);
}

uint to_float16(float x) {
    uint word = floatBitsToUint(x), rest = word & 0x7fffffffu, bits;
    if (rest > 0x7f800000u) bits = 0x7e00u;
    else if (rest >= 0x38800000u) bits = min(rounded_shift(rest - 0x38000000u, 13u), 0x7c00u);
    else bits = rounded_shift(rest & 0x7fffffu | 0x800000u, min(126u - (rest >> 23), 31u));
    return bits | word >> 16 & 0x8000u;
}

float from_bfloat16(uint bits) {
    return uintBitsToFloat(bits << 16);
}

uint to_bfloat16(float x) {
    uint word = floatBitsToUint(x);
    return (word & 0x7fffffffu) > 0x7f800000u ? word >> 16 | 0x7fc0u : rounded_shift(word, 16u);
}

float from_float8_e4m3fn(uint bits) {
    uint rest = bits & 0x7fu;
    uint word = rest == 0x7fu ? 0x7fc00000u : (rest << 20) + 0x3c000000u;
    if (rest < 8u) word = floatBitsToUint(float(rest) * 0.001953125);
    return uintBitsToFloat(word | (bits & 0x80u) << 24);
}

// It has no infinity, and saturates at 448.
uint to_float8_e4m3fn(float x) {
    uint word = floatBitsToUint(x), rest = word & 0x7fffffffu, bits;
    if (rest > 0x7f800000u) bits = 0x7fu;
    else if (rest >= 0x3c800000u) bits = min(rounded_shift(rest - 0x3c000000u, 20u), 0x7eu);
    else bits = rounded_shift(rest & 0x7fffffu | 0x800000u, min(141u - (rest >> 23), 31u));
    return bits | word >> 24 & 0x80u;
}

// A float64, cut to a float32 with its last bit set if any was lost. Rounding that to a narrow type rounds only once.
float odd_from_float64(uvec2 bits) {
    uint rest = bits.y & 0x7fffffffu, word;
    if (less_u64(uvec2(0u, 0x7ff00000u), uvec2(bits.x, rest))) word = 0x7fc00000u;
    else if (rest >= 0x47f00000u) word = 0x7f800000u;
    else if (rest < 0x38100000u) word = 0u;
    else word = (rest - 0x38000000u) << 3 | bits.x >> 29 | uint(bits.x << 3 != 0u);
    return uintBitsToFloat(word | bits.y & 0x80000000u);
}

float from_float64(uvec2 bits) {
    uint rest = bits.y & 0x7fffffffu;
    if (rest < 0x36900000u || rest >= 0x47f00000u) return odd_from_float64(bits);
    uint word = ((rest - 0x38000000u) << 3) + rounded_shift(bits.x >> 1 | bits.x & 1u, 28u);
    if (rest < 0x38100000u) {
        uint significand = (rest & 0xfffffu | 0x100000u) << 10 | bits.x >> 22 | uint(bits.x << 10 != 0u);
        word = rounded_shift(significand, 904u - (rest >> 20));
    }
    return uintBitsToFloat(word | bits.y & 0x80000000u);
}

uvec2 to_float64(float x) {
    uint word = floatBitsToUint(x), rest = word & 0x7fffffffu, sign_bit = word & 0x80000000u;
    if (rest == 0u) return uvec2(0u, sign_bit);
    uint shift = uint(max(23 - findMSB(rest), 0));
    uint bias = rest >= 0x7f800000u ? 0x70000000u : 0x38000000u - (shift << 20);
    return uvec2(rest << shift << 29, (rest << shift >> 3) + bias | sign_bit);
}

// NVIDIA's driver converts a word as signed if it can see that it was widened from a signed byte, so that is hidden.
real from_u32_R(uint a) {
    return real(a ^ zero);
}

float from_u64_f32(uvec2 a) {
    if (a.y == 0u) return from_u32_f32(a.x);
    int excess = findMSB(a.y) + 1;
    uvec2 top = left_shift_wide(a, uvec2(32 - excess, 0u));
    return float(top.y | uint(top.x != 0u)) * power_of_two_f32(excess);
}

double from_u64_f64(uvec2 a) {
    return from_u32_f64(a.y) * 4294967296.0 + from_u32_f64(a.x);
}

// The significand of a normal number, as an integer of 53 bits.
uvec2 significand_f32(float x) {
    uint bits = floatBitsToUint(x) & 0x7fffffu | 0x800000u;
    return uvec2(bits << 29, bits >> 3);
}

uvec2 significand_f64(double x) {
    uvec2 bits = unpackDouble2x32(x);
    return uvec2(bits.x, bits.y & 0xfffffu | 0x100000u);
}

// `x` cut to half its precision, so that products of such halves are exact.
float upper_half_f32(float x) {
    return uintBitsToFloat(floatBitsToUint(x) & 0xfffff000u);
}

double upper_half_f64(double x) {
    return packDouble2x32(unpackDouble2x32(x) & uvec2(0xf8000000u, 0xffffffffu));
}
