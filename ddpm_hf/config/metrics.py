"""The scores that reports hold, with their names for people."""

METRICS = {
    "bits_per_dim": "Bits/dim",
    "frechet_distance": "Fréchet distance",
    "kid": "KID",
    "precision": "Precision",
    "recall": "Recall",
    "fid": "FID",
    "inception_score": "Inception score",
    "near_copy_share": "Share of near-copies",
}
