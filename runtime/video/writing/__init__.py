"""From pictures, maps and sound to an output: a sink writes it, and `target.Target` puts it in its place."""
