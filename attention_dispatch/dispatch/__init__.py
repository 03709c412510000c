"""One call, in reading order: `entry`, `normalise`, `selection`, `execution`, `checks`."""
