"""The benchmark's ViT-B/16, with rotary positions and dropout after attention, and its step."""

LAYERS, WIDTH, HEADS, DROPOUT = 12, 768, 12, 0.1
SIDE, PATCH, CLASSES = 224, 16, 1000
BATCH, STEPS = 8, 4
STEP_TOKENS = BATCH * (1 + (SIDE // PATCH) ** 2)

CONFIG = {
    "model_type": "moiety_stack",
    "image_size": SIDE,
    "num_channels": 3,
    "patch_size": PATCH,
    "num_labels": CLASSES,
    "stack": {
        "num_layers": LAYERS,
        "dim_model": WIDTH,
        "residual_norm_style": "pre",
        "position_encoding_config": {
            "name": "learnable",
            "seq_len": (SIDE // PATCH) ** 2,
            "add_class_token": True,
        },
        "multi_head_config": {
            "num_heads": HEADS,
            "residual_dropout": DROPOUT,
            "use_rotary_embeddings": True,
            "attention": {"name": "scaled_dot_product"},
        },
        "feedforward_config": {"name": "MLP", "activation": "gelu", "hidden_layer_multiplier": 4},
    },
}
