"""ZeRO-Offload for a train step that the user jits."""
