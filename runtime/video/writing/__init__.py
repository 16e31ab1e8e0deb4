"""Writing frames, saliency maps and audio. A `Sink` writes an output, and a `Target` moves it to its final path."""
