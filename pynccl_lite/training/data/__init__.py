"""From text and JSON Lines files to each rank's batches, in bounded memory and without torch."""
