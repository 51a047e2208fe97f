"""Losses against PyTorch, with every reduction."""

import numpy as np

from interop.nn_oracle import Fixed, cases, function, labels, layer, normal, unit

LOGITS, CLASSES = normal(6, 5) * 3, np.array([0, 4, 2, 2, -100, 1])
MAPS, MAP_CLASSES = normal(2, 5, 3, 4), labels(5, 2, 3, 4)
WEIGHT, SIGNS = Fixed(unit(5)), Fixed([1, -1, -1, 1, -1, 1])
ERRORS = np.array([-3, -1, -0.5, 0, 0.25, 0.5, 1, 3.0])


def loss(name, *args, **options):
    return [layer(name, reduction=reduction, **options)(*args) for reduction in ("mean", "sum", "none")]


test_classes = cases(
    *(
        case
        for name, options in [
            ("NLLLoss", {}),
            ("NLLLoss", {"weight": WEIGHT}),
            ("CrossEntropyLoss", {}),
            ("CrossEntropyLoss", {"weight": WEIGHT}),
            ("CrossEntropyLoss", {"label_smoothing": 0.25}),
            ("CrossEntropyLoss", {"weight": WEIGHT, "label_smoothing": 0.25}),
        ]
        for case in [
            *loss(name, LOGITS, CLASSES, **options),
            *loss(name, MAPS, MAP_CLASSES, ignore_index=2, **options),
            *loss(name, LOGITS[0], np.array(3), **options),
            *loss(name, LOGITS[:0], CLASSES[:0], **options),
        ]
    ),
    *loss("CrossEntropyLoss", LOGITS, np.full(6, -100)),
    *loss("NLLLoss", LOGITS, np.full(6, -100), weight=WEIGHT),
    *loss("CrossEntropyLoss", LOGITS, labels(5, 6).astype(np.uint8)),
    *loss("CrossEntropyLoss", LOGITS, unit(6, 5)),
    *loss("CrossEntropyLoss", LOGITS[0], unit(5), weight=WEIGHT),
    *loss("CrossEntropyLoss", MAPS, unit(2, 5, 3, 4), weight=WEIGHT, label_smoothing=0.25),
    *loss("CrossEntropyLoss", np.array([[0, -np.inf, 1e4]]), np.array([0])),
)

test_probabilities = cases(
    *loss("BCELoss", unit(6, 5), unit(6, 5), weight=WEIGHT),
    *loss("BCEWithLogitsLoss", LOGITS, unit(6, 5)),
    *loss("BCEWithLogitsLoss", LOGITS, unit(6, 5), weight=WEIGHT, pos_weight=Fixed(unit(5) * 3)),
    *loss("BCEWithLogitsLoss", np.array([-500, 0, 0, 500.0]), Fixed([1, 0, 1, 0])),
    *loss("KLDivLoss", LOGITS, unit(6, 5)),
    *loss("KLDivLoss", LOGITS, -unit(6, 5), log_target=True),
    function("kl_div", LOGITS, Fixed(np.eye(6, 5)), reduction="batchmean"),
)

# Even in float64, PyTorch bounds the slope with a float32 constant.
test_certain_probabilities = cases(
    function("binary_cross_entropy", np.array([0, 0, 1, 1.0]), Fixed([0, 1, 0, 1]), reduction="none"),
    dtypes=["float32"],
)

test_regression = cases(
    *(case for name in ("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss") for case in loss(name, ERRORS, np.zeros(8))),
    *loss("SmoothL1Loss", ERRORS, np.zeros(8), beta=0.5),
    *loss("SmoothL1Loss", ERRORS, np.zeros(8), beta=0.0),
    *loss("HuberLoss", ERRORS, np.zeros(8), delta=0.5),
    *loss("MSELoss", LOGITS, normal(5)),
    *(function(name, ERRORS, normal(8), weight=Fixed(unit(8))) for name in ("mse_loss", "l1_loss", "huber_loss")),
)

test_margins = cases(
    *loss("CosineEmbeddingLoss", LOGITS, normal(6, 5), SIGNS, margin=-0.25),
    *loss("CosineEmbeddingLoss", LOGITS[0], normal(5), Fixed(1)),
    *loss("MarginRankingLoss", normal(6), normal(6), SIGNS, margin=0.5),
    *loss("MarginRankingLoss", np.zeros(6), np.zeros(6), SIGNS),
    *loss("TripletMarginLoss", normal(6, 5), normal(6, 5), normal(6, 5)),
    *loss("TripletMarginLoss", normal(6, 5), normal(6, 5), normal(6, 5), margin=2.0, p=1, swap=True),
)
