"""Public ONNX models, with an input for each."""

import numpy as np

TOKENS = np.random.default_rng(0).integers(1000, 20000, (4, 32))
PHONEMES = np.random.default_rng(0).integers(3, 60, (1, 48))
HELLO_WORLD = np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]])
KOKORO_PROBE = "/decoder/decoder/decode.3/Div_4_output_0"
# Repository, file, inputs, and the relative L2 errors measured independently for f16 and bf16 storage.
ONNX_MODELS = {
    "MiniLM": (
        "Xenova/all-MiniLM-L6-v2",
        "onnx/model.onnx",
        {
            "input_ids": TOKENS,
            "attention_mask": np.ones_like(TOKENS),
            "token_type_ids": np.zeros_like(TOKENS),
        },
        {"f16": 6.2e-4, "bf16": 4.2e-3},
    ),
    "piper": (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        # Without noise, so that the waveform repeats.
        {"input": PHONEMES, "input_lengths": np.array([48]), "scales": np.array([0, 1, 0], np.float32)},
        {"f16": 3.4e-2, "bf16": 1.6e-1},
    ),
    "Kokoro": (
        "onnx-community/Kokoro-82M-v1.0-ONNX",
        "onnx/model.onnx",
        # Its error depends on the input: random phonemes and styles give up to 30 times as much.
        {"input_ids": HELLO_WORLD, "style": np.zeros((1, 256), np.float32), "speed": np.ones(1, np.float32)},
        {"f16": 2.2e-4, "bf16": 1.9e-3},
    ),
}


def smollm2(download):
    names = (
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
        "config.json",
    )
    return [download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names][-1].parent
