"""These helpers know nothing of the compiler, so every layer may use them."""
