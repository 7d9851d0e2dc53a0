// sin, cos and tan. A reduced angle is (high, low, quarter turns), with high + low in [-π/4, π/4].

// The 32 bits of 2/π that start `position` bits after a point that has 64 zeros before it.
uint two_over_pi_bits(int position) {
    const uint words[] = uint[]($TWO_OVER_PI_WORDS);
    int shift = position & 31;
    return words[position >> 5] << shift | words[(position >> 5) + 1] >> 1 >> (31 - shift);
}

// A word plus a fraction of at most 1 that is held as (high, low). A float32 has room for only half a word.
precise real2 after_word_R(uint word, real2 fraction) {
    real2 lower = exact_sum_R(real(word & 0xffffu), fraction.x);
    real2 upper = exact_sum_R(real(word & 0xffff0000u), lower.x);
    return real2(upper.x, upper.y + (lower.y + fraction.y));
}

// Payne and Hanek's method: multiply by just those bits of 2/π that affect the product modulo 4.
precise real3 reduced_large_angle_R(real x) {
    uvec2 significand = significand_R(x);
    int first_bit = int(high_word_R(x) >> $HIGH_FRACTION_BITS) - $BIAS + 10;
    uint words[6];
    uvec2 carry = uvec2(0u);
    uint previous = 0u;
    for (int k = 0; k < 6; k++) {
        uint factor = two_over_pi_bits(first_bit + 32 * (5 - k));
        uvec2 low = add_wide(full_product(significand.x, factor), uvec2(carry.x, 0u));
        uvec2 sum = add_wide(full_product(significand.y, previous), uvec2(low.x, 0u));
        carry = add_wide(add_wide(uvec2(low.y, 0u), uvec2(sum.y, 0u)), uvec2(carry.y, 0u));
        words[k] = sum.x;
        previous = factor;
    }
    // The top two bits are the turns. Past half a turn, count back from the next.
    uint back = uint(int(words[5] << 2) >> 31);
    real2 fraction = real2(0.0);
    for (int k = 1; k < 5; k++) fraction = after_word_R(words[k] ^ back, fraction) * power_of_two_R(-32);
    fraction = after_word_R((words[5] ^ back) & 0x3fffffffu, fraction) * power_of_two_R(-30);
    real2 product = exact_product_R(fraction.x, $HALF_PI_HIGH);
    real2 angle = exact_sum_R(product.x, product.y + (fraction.x * $HALF_PI_LOW + fraction.y * $HALF_PI_HIGH));
    return real3(angle * (back == 0u ? 1.0 : -1.0), ((words[5] >> 30) - back) & 3u);
}

// For a finite angle that is not negative. Every piece of π/2 but the last is so short that its multiples are exact.
precise real3 reduced_angle_R(real x) {
    if (x >= $LARGE_ANGLE) return reduced_large_angle_R(x);
    real turns = rint_R(x * $TWO_OVER_PI);
    real2 first = exact_sum_R(x - turns * $HALF_PI_0, -turns * $HALF_PI_1);
    real2 second = exact_sum_R(first.x, -turns * $HALF_PI_2);
    real2 third = exact_sum_R(second.x, -turns * $HALF_PI_3);
    return real3(third.x, first.y + second.y + third.y - turns * $HALF_PI_4, turns);
}

precise real turned_sine_R(real3 angle, int more_turns) {
    int turns = int(angle.z) + more_turns;
    real square = angle.x * angle.x;
    real sine = angle.x + fma(angle.x * square, sine_series_R(square), angle.y);
    real cosine = 1.0 + fma(square, cosine_series_R(square), -angle.x * angle.y);
    real unturned = (turns & 1) == 0 ? sine : cosine;
    return (turns & 2) == 0 ? unturned : -unturned;
}

precise real sin_R(real x) {
    if (isnan(x) || isinf(x)) return nan_R();
    return x == 0.0 ? x : turned_sine_R(reduced_angle_R(abs(x)), x < 0.0 ? 2 : 0);
}

precise real cos_R(real x) {
    if (isnan(x) || isinf(x)) return nan_R();
    return turned_sine_R(reduced_angle_R(abs(x)), 1);
}

precise real tan_R(real x) {
    if (isnan(x) || isinf(x)) return nan_R();
    real3 angle = reduced_angle_R(abs(x));
    return x == 0.0 ? x : divide_R(turned_sine_R(angle, x < 0.0 ? 2 : 0), turned_sine_R(angle, 1));
}
