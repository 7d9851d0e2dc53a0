// Division and square roots. A card's own float32 results are a unit or two off: on an H100, `x / x` is not 1 for a
// sixth of all x. A fused multiply-add gives the exact remainder of such a result, and so the correctly rounded one.

// Vulkan lets a device round the product first. The software devices that do so divide correctly themselves.
bool is_fma_fused() {
    precise float x = hidden_f32(1.000244140625);
    precise float lost = fma(x, x, -1.00048828125);
    return lost > 0.0;
}

float stepped(float x, int units) {
    return intBitsToFloat(floatBitsToInt(x) + units);
}

// Vulkan bounds a quotient's error only for divisors whose reciprocal is a normal number. Scaling sees to that, and keeps
// the remainders from underflowing. One step of Newton's method then leaves two candidates, and the nearer one wins.
precise float divide_f32(float a, float b) {
    float scale = min(abs(a), abs(b)) < power_of_two_f32(-76) ? power_of_two_f32(50) : 1.0;
    if (abs(b) > power_of_two_f32(126)) scale = 0.25;
    float dividend = a * scale, divisor = b * scale;
    float rough = dividend / divisor;
    float finite = clamp(rough, -3.4028235e38, 3.4028235e38);
    float near = fma(fma(-finite, divisor, dividend), 1.0 / divisor, finite);
    float rest = fma(-near, divisor, dividend);
    float other = stepped(near, (rest < 0.0) == (dividend < 0.0) ? 1 : -1);
    float nearest = isinf(near) ? near : abs(fma(-other, divisor, dividend)) < abs(rest) ? other : near;
    return is_fma_fused() ? (abs(near) >= power_of_two_f32(-126) ? nearest : rough) : rough;
}

precise double divide_f64(double a, double b) {
    double scale = abs(b) > power_of_two_f64(1022) ? 0.25 : 1.0;
    return (a * scale) / (b * scale);
}

// This is Tuckerman's test: a root is correctly rounded if x lies between its products with its two neighbours. It mends
// an error of one unit. Scaling keeps the remainders from underflowing.
precise float sqrt_f32(float x) {
    bool is_small = x < power_of_two_f32(-64);
    float square = is_small ? x * power_of_two_f32(80) : x;
    float rough = sqrt(square);
    float below = stepped(rough, -1), above = stepped(rough, 1);
    float nearest = fma(-below, rough, square) <= 0.0 ? below : fma(-above, rough, square) > 0.0 ? above : rough;
    float root = (is_fma_fused() ? nearest : rough) * (is_small ? power_of_two_f32(-40) : 1.0);
    return x < 0.0 ? nan_f32() : x == 0.0 || isinf(x) ? x : root;
}

double sqrt_f64(double x) {
    return x < 0.0 ? nan_f64() : x == 0.0 || isinf(x) ? x : sqrt(x);
}
