// Logarithms and powers: x is 2^n (1 + f), with 1 + f in [√½, √2].

// (f, n) for a positive finite number.
precise real2 near_one_R(real x) {
    real2 parts = split_R(x);
    return parts.x > $SQRT2 ? real2(0.5 * parts.x - 1.0, parts.y + 1.0) : real2(parts.x - 1.0, parts.y);
}

// log(1 + f) - f
precise float curvature_f32(float f) {
    return f * f * log1p_series_f32(f);
}

// With s = f / (2 + f), log(1 + f) is 2 atanh(s), and 2s is f - sf.
precise double curvature_f64(double f) {
    double s = f / (f + 2.0);
    return s * fma(s * s, atanh_series_f64(s * s), -f);
}

real unless_special_R(real x, real logarithm) {
    return x == 0.0 ? -infinity_R() : x < 0.0 ? nan_R() : isnan(x) || isinf(x) ? x : logarithm;
}

precise real log_R(real x) {
    real2 parts = near_one_R(x);
    return unless_special_R(x, parts.y * $LN2_HIGH + (parts.x + (curvature_R(parts.x) + parts.y * $LN2_LOW)));
}

precise real log2_R(real x) {
    real2 parts = near_one_R(x);
    return unless_special_R(x, parts.y + (parts.x + curvature_R(parts.x)) * $LOG2_E);
}

// The large term is exact and is added last.
precise real log10_R(real x) {
    real2 parts = near_one_R(x);
    real small = parts.y * $LOG10_2_LOW + curvature_R(parts.x) * $LOG10_E;
    return unless_special_R(x, parts.y * $LOG10_2_HIGH + (parts.x * $LOG10_E + small));
}

precise real log1p_R(real x) {
    real rounded = x + 1.0;
    real2 parts = near_one_R(rounded);
    real small = curvature_R(parts.x) + parts.y * $LN2_LOW + divide_R(x - (rounded - 1.0), rounded);
    return rounded == 1.0 ? x : unless_special_R(rounded, parts.y * $LN2_HIGH + (parts.x + small));
}

// log(x) as two floats, by n ln 2 + 2 atanh(s). exp multiplies its error by the size of its argument.
precise real2 extended_log_R(real x) {
    real2 parts = near_one_R(x);
    real2 divisor = exact_sum_R(2.0, parts.x);
    real s = parts.x / divisor.x;
    real2 back = exact_product_R(s, divisor.x);
    real s_low = (parts.x - back.x - back.y - s * divisor.y) / divisor.x;
    real2 square = exact_product_R(s, s);
    real2 cube = exact_product_R(square.x, s) + real2(0.0, square.y * s);
    real2 cubic = exact_product_R(cube.x, $TWO_THIRDS_HIGH);
    real small = cubic.y + cube.y * $TWO_THIRDS_HIGH + cube.x * $TWO_THIRDS_LOW;
    small += 2.0 * s_low * (1.0 + square.x * (1.0 + square.x)) + parts.y * $LN2_LOW;
    real2 first = exact_sum_R(parts.y * $LN2_HIGH, s + s);
    real2 second = exact_sum_R(first.x, cubic.x);
    small += first.y + second.y;
    return exact_sum_R(second.x, small + cube.x * square.x * atanh_tail_series_R(square.x));
}

// exp(high + low), with so little error before the last rounding that exact powers come out exact.
precise real extended_exp_R(real high, real low) {
    if (high < $LOWEST_EXPONENT * $LN2) return 0.0;
    if (high > $HIGHEST_EXPONENT * $LN2) return infinity_R();
    real n = rint_R(high * $LOG2_E);
    real2 rest = exact_sum_R(high - n * $LN2_HIGH, low - n * $LN2_LOW);
    real2 linear = exact_sum_R(1.0, rest.x);
    real small = rest.x * rest.x * expm1_series_R(rest.x) + (rest.y * linear.x + linear.y);
    return scaled_R(linear.x + small, int(n));
}

precise real power_R(real x, real y) {
    if (x == 1.0 || y == 0.0) return 1.0;
    if (isnan(x) || isnan(y)) return nan_R();
    bool whole = floor(y) == y;
    if (!whole && x < 0.0 && !isinf(x)) return nan_R();
    real magnitude;
    if (x == 0.0 || isinf(x)) {
        magnitude = (x == 0.0) == (y < 0.0) ? infinity_R() : 0.0;
    } else {
        // An exponent this large takes every base but 1 out of range, and its products still do not overflow.
        real exponent = clamp(y, -power_of_two_R(70), power_of_two_R(70));
        real2 logarithm = extended_log_R(abs(x));
        real2 product = exact_product_R(exponent, logarithm.x);
        magnitude = extended_exp_R(product.x, product.y + exponent * logarithm.y);
    }
    return whole && floor(0.5 * y) < 0.5 * y ? copysign_R(magnitude, x) : magnitude;
}
