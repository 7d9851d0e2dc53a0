"""What it costs that training loses nothing: `python -m bench.safety --against CHECKOUT`."""
