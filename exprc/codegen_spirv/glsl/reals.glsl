// What the math functions share, and the exact ops. Nothing relies on fma being fused.

// The same value, which the driver cannot tell from any other. It would fold `x - x` and `x * 0`, and lose a NaN.
real hidden_R(real x) {
    return with_high_word_R(x, high_word_R(x) ^ zero);
}

real infinity_R() {
    return with_high_word_R(0.0, $EXPONENT_MASK ^ zero);
}

real nan_R() {
    return with_high_word_R(0.0, 0x7fffffffu ^ zero);
}

real negative_R(real x) {
    return with_high_word_R(x, high_word_R(x) ^ 0x80000000u);
}

real copysign_R(real magnitude, real x) {
    return with_high_word_R(magnitude, high_word_R(magnitude) & 0x7fffffffu | high_word_R(x) & 0x80000000u);
}

// A driver without float controls would take the plain choice for its own maximum, which drops a NaN.
real maximum_R(real a, real b) {
    return isnan(a) || a > b ? hidden_R(a) : b;
}

real minimum_R(real a, real b) {
    return isnan(a) || a < b ? hidden_R(a) : b;
}

float rint_f32(float x) {
    return roundEven(x);
}

// Mesa's software driver gets roundEven and trunc of a double wrong.
precise double rint_f64(double x) {
    double below = floor(x);
    bool up = x - below == 0.5 ? 2.0 * floor(0.5 * below) < below : x - below > 0.5;
    return copysign_f64(up ? below + 1.0 : below, x);
}

double trunc_f64(double x) {
    return copysign_f64(floor(abs(x)), x);
}

real power_of_two_R(int exponent) {
    return with_high_word_R(0.0, uint(exponent + $BIAS) << $HIGH_FRACTION_BITS);
}

// In two steps, because no one float spans the range.
precise real scaled_R(real x, int exponent) {
    return x * power_of_two_R(exponent >> 1) * power_of_two_R(exponent - (exponent >> 1));
}

// A positive finite number as (m, n), for m × 2^n with m in [1, 2).
precise real2 split_R(real x) {
    bool subnormal = x < $SMALLEST_NORMAL;
    real normal = subnormal ? x * power_of_two_R($PRECISION) : x;
    uint word = high_word_R(normal);
    int exponent = int(word >> $HIGH_FRACTION_BITS) - $BIAS - (subnormal ? $PRECISION : 0);
    return real2(with_high_word_R(normal, word & ~$EXPONENT_MASK | high_word_R(1.0)), exponent);
}

// The rounded sum, and exactly what it lost. `large` must be zero or the larger in magnitude.
precise real2 exact_sum_R(real large, real small) {
    real total = large + small;
    return real2(total, (large - total) + small);
}

precise real2 exact_product_R(real a, real b) {
    real product = a * b;
    real a_high = upper_half_R(a), b_high = upper_half_R(b);
    real a_low = a - a_high, b_low = b - b_high;
    return real2(product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low);
}

// A running sum and what it has lost, by Knuth's two-sum. An infinite sum's error is NaN, which must not flow back.
precise real2 summed_R(real2 total, real term) {
    real next = term + total.y;
    real sum = total.x + next;
    real added = sum - total.x;
    return real2(sum, isinf(sum) || isnan(sum) ? 0.0 : (total.x - (sum - added)) + (next - added));
}

// Long division of the significands. Each digit is short enough for its multiple of the divisor to be exact.
precise real fmod_R(real x, real y) {
    if (isnan(x) || isnan(y) || isinf(x) || y == 0.0) return nan_R();
    if (abs(x) < abs(y)) return x;
    real2 dividend = split_R(abs(x)), divisor = split_R(abs(y));
    real rest = dividend.x, upper = upper_half_R(divisor.x);
    int bits = int(dividend.y - divisor.y);
    do {
        rest *= power_of_two_R(min(bits, $DIGIT_BITS));
        real digit = rint_R(rest / divisor.x);
        rest = rest - digit * upper - digit * (divisor.x - upper);
        if (rest < 0.0) rest += divisor.x;
        bits -= $DIGIT_BITS;
    } while (bits > 0);
    return copysign_R(scaled_R(rest, int(divisor.y)), x);
}

real from_i64_R(uvec2 a) {
    real magnitude = from_u64_R(magnitude_of(a));
    return is_negative(a) ? -magnitude : magnitude;
}

// Conversions to integers saturate, and NaN becomes 0.
int to_i32_R(real x) {
    return isnan(x) ? 0 : x >= 2147483648.0 ? 0x7fffffff : int(max(x, real(-2147483648.0)));
}

uint to_u32_R(real x) {
    return isnan(x) || x < 1.0 ? 0u : x >= 4294967296.0 ? 0xffffffffu : uint(x);
}

precise uvec2 to_u64_R(real x) {
    if (isnan(x) || x < 1.0) return uvec2(0u);
    if (x >= power_of_two_R(64)) return uvec2(0xffffffffu);
    real high = floor(x * power_of_two_R(-32));
    return uvec2(uint(x - high * 4294967296.0), uint(high));
}

uvec2 to_i64_R(real x) {
    uvec2 magnitude = to_u64_R(abs(x));
    if (is_negative(magnitude)) return where_wide(x < 0.0, uvec2(0u, 0x80000000u), uvec2(0xffffffffu, 0x7fffffffu));
    return x < 0.0 ? negative_wide(magnitude) : magnitude;
}
