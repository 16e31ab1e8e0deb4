"""`--mode crop`. A `window` slides along the frame, `aim` rates its places, and the `camera` moves it among them."""
