"""Step control: loss scaling, skipping, accumulation, spike detection and clipping."""
