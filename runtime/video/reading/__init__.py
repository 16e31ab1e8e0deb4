"""From an input to pictures and sound: `discovery` finds inputs, and `source.Source` reads one."""
