"""The roofline model, and the measurement of the hardware limits that it uses."""
