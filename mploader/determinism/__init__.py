"""All that stored states depend on. What these files compute must never change."""
