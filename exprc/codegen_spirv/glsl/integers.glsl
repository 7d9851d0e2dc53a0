// Integer ops that GLSL lacks or leaves undefined. A 64-bit integer is a uvec2 of its low and high word.

// Without a branch, because index arithmetic has many of these.
int quotient_i32(int a, int b) {
    int keep = int(uint(b + 1) > 1u);
    return a / (b * keep + 1 - keep) * (keep + (1 - keep) * b);
}

uint quotient_u32(uint a, uint b) {
    return a / max(b, 1u) * min(b, 1u);
}

int left_shift_i32(int a, int count) {
    return uint(count) < 32u ? a << count : 0;
}

uint left_shift_u32(uint a, uint count) {
    return count < 32u ? a << count : 0u;
}

int right_shift_i32(int a, int count) {
    return a >> min(uint(count), 31u);
}

uint right_shift_u32(uint a, uint count) {
    return count < 32u ? a >> count : 0u;
}

uint power_u32(uint base, uint exponent) {
    uint result = 1u;
    for (; exponent != 0u; exponent >>= 1) {
        if ((exponent & 1u) != 0u) result *= base;
        base *= base;
    }
    return result;
}

int power_i32(int base, int exponent) {
    return int(power_u32(uint(base), uint(exponent)));
}

// For `?:` between plain vectors, pyshaderc's compiler gives invalid SPIR-V.
uvec2 where_wide(bool condition, uvec2 a, uvec2 b) {
    return uvec2(condition ? a.x : b.x, condition ? a.y : b.y);
}

uvec2 widened(int a) {
    return uvec2(a, a >> 31);
}

bool is_negative(uvec2 a) {
    return int(a.y) < 0;
}

uvec2 add_wide(uvec2 a, uvec2 b) {
    uint low = a.x + b.x;
    return uvec2(low, a.y + b.y + uint(low < a.x));
}

uvec2 subtract_wide(uvec2 a, uvec2 b) {
    return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x));
}

uvec2 negative_wide(uvec2 a) {
    return subtract_wide(uvec2(0u), a);
}

uvec2 magnitude_of(uvec2 a) {
    return is_negative(a) ? negative_wide(a) : a;
}

uvec2 full_product(uint a, uint b) {
    uint high, low;
    umulExtended(a, b, high, low);
    return uvec2(low, high);
}

uvec2 multiply_wide(uvec2 a, uvec2 b) {
    return full_product(a.x, b.x) + uvec2(0u, a.x * b.y + a.y * b.x);
}

bool less_u64(uvec2 a, uvec2 b) {
    return a.y == b.y ? a.x < b.x : a.y < b.y;
}

bool less_i64(uvec2 a, uvec2 b) {
    return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y);
}

uvec2 left_shift_wide(uvec2 a, uvec2 count) {
    uint n = count.x;
    if (count.y != 0u || n >= 64u) return uvec2(0u);
    if (n >= 32u) return uvec2(0u, a.x << (n - 32u));
    return uvec2(a.x << n, a.y << n | a.x >> 1 >> (31u - n));
}

uvec2 right_shift_u64(uvec2 a, uvec2 count) {
    uint n = count.x;
    if (count.y != 0u || n >= 64u) return uvec2(0u);
    if (n >= 32u) return uvec2(a.y >> (n - 32u), 0u);
    return uvec2(a.x >> n | a.y << 1 << (31u - n), a.y >> n);
}

uvec2 right_shift_i64(uvec2 a, uvec2 count) {
    uvec2 sign_bits = uvec2(int(a.y) >> 31);
    return right_shift_u64(a ^ sign_bits, count) ^ sign_bits;
}

uvec2 quotient_u64(uvec2 a, uvec2 b) {
    if (b == uvec2(0u)) return b;
    if ((a.y | b.y) == 0u) return uvec2(a.x / b.x, 0u);
    // Long division: the dividend's bits move into `rest`, and the quotient's take their place.
    uvec2 rest = uvec2(0u);
    for (int bit = 0; bit < 64; bit++) {
        rest = add_wide(rest, rest) | uvec2(a.y >> 31, 0u);
        a = add_wide(a, a);
        if (!less_u64(rest, b)) {
            rest = subtract_wide(rest, b);
            a.x |= 1u;
        }
    }
    return a;
}

uvec2 quotient_i64(uvec2 a, uvec2 b) {
    uvec2 result = quotient_u64(magnitude_of(a), magnitude_of(b));
    return is_negative(a ^ b) ? negative_wide(result) : result;
}

uvec2 power_wide(uvec2 base, uvec2 exponent) {
    uvec2 result = uvec2(1u, 0u);
    for (; exponent != uvec2(0u); exponent = right_shift_u64(exponent, uvec2(1u, 0u))) {
        if ((exponent.x & 1u) != 0u) result = multiply_wide(result, base);
        base = multiply_wide(base, base);
    }
    return result;
}
