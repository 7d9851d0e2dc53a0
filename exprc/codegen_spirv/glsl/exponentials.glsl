// exp and what is made of it: x is n ln 2 + r, and exp(r) is a polynomial.

// (r, n), for an x that is limited to where results are neither 0 nor infinite, and a little beyond.
precise real2 without_ln2_R(real x) {
    real limited = clamp(x, $LOWEST_EXPONENT * $LN2, $HIGHEST_EXPONENT * $LN2);
    real n = rint_R(limited * $LOG2_E);
    return real2(limited - n * $LN2_HIGH - n * $LN2_LOW, n);
}

precise real exp_R(real x) {
    real2 parts = without_ln2_R(x);
    return isnan(x) ? x : scaled_R(fma(parts.x, exp_series_R(parts.x), real(1.0)), int(parts.y));
}

precise real exp2_R(real x) {
    real limited = clamp(x, $LOWEST_EXPONENT, $HIGHEST_EXPONENT);
    real n = rint_R(limited);
    real rest = (limited - n) * $LN2;
    return isnan(x) ? x : scaled_R(fma(rest, exp_series_R(rest), real(1.0)), int(n));
}

// Half the result is formed first, because the largest 2^n overflows where the result does not.
precise real expm1_R(real x) {
    real least = power_of_two_R(-$PRECISION);
    real2 parts = without_ln2_R(max(x, real(-$PRECISION)));
    real growth = fma(parts.x * parts.x, expm1_series_R(parts.x), parts.x);
    real half_power = power_of_two_R(int(parts.y) - 1);
    real result = 2.0 * fma(half_power, growth, half_power - 0.5);
    return isnan(x) || abs(x) < least ? x : result;
}

// Neither this nor expm1 calls a function under a condition. With both branches, Mesa 22's optimising lavapipe got an
// LSTM's gates wrong by a factor of about 2^-126.
precise real tanh_R(real x) {
    real growth = expm1_R(2.0 * abs(x));
    real quotient = divide_R(growth, growth + 2.0), saturated = power_of_two_R($PRECISION + 1);
    real magnitude = growth > saturated ? 1.0 : quotient;
    return isnan(x) ? x : copysign_R(magnitude, x);
}

precise real sigmoid_R(real x) {
    real small = exp_R(-abs(x));
    return divide_R(x < 0.0 ? small : 1.0, 1.0 + small);
}

precise real erf_R(real x) {
    if (isnan(x)) return x;
    real limited = min(abs(x), $ERF_IS_ONE);
    if (limited < 1.0) return copysign_R(fma(limited, erf_series_R(limited * limited), limited), x);
    return copysign_R(1.0 - exp_R(log_erfc_series_R(limited - 1.0)), x);
}
