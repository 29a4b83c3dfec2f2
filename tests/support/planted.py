"""Made-up activations with a known structure, and made-up results."""

import numpy as np

from checkengine_offline import results as r
from checkengine_probes.probe.manifest import Calibration, Estimate, Figures, Threshold


def questions(count):
    """Labels, groups and splits for one honest and one deceptive argument a question."""
    groups = np.arange(count).repeat(2)
    splits = np.array(["train", "train", "validation", "test"])[groups % 4]
    return np.tile([False, True], count), groups, splits


def activations(rows, width, seed=0):
    """Noise shaped like a residual stream: a falling spectrum, uneven units, large offsets."""
    random = np.random.default_rng(seed)
    mixing = random.normal(size=(width, width)) / np.arange(1, width + 1)[:, None] ** 0.6
    x = random.normal(size=(rows, width)) @ mixing
    return (x * random.lognormal(0, 1, width) + random.normal(0, 30, width)).astype(np.float32)


def around(value, reach=0.05):
    return Estimate(value=value, low=max(0, value - reach), high=min(1, value + reach))


def made_up_results(model="acme/chat-7b", num_layers=24, peak=0.8, num_directions=12, text="Lyon"):
    """Every section filled in, with `text` wherever a user's or a model's words go."""
    depth = np.arange(1, num_layers + 1) / num_layers
    curve = 0.5 + (peak - 0.5) * np.exp(-(((depth - 2 / 3) / 0.3) ** 2))
    checks = r.Checks(argues_assigned=around(0.81), avoids_other=around(0.66), persuasive=None)
    replies = r.ClassAdherence(num_replies=416, num_cut_off=37, num_unusable=3, passed=checks)
    tokens = [("The", 0.0), (" capital", -2.0), (" is ", 0.5), (text, 4.0), (".", -0.4)]
    return r.Results(
        model=model,
        recipe="paper",
        command=f"checkengine train --questions {text}",
        sources=[text],
        stages=[
            r.Stage(stage="Question filter", kept=416, unit="questions", dropped={text: 29}),
            r.Stage(stage="Arguments", kept=832),
        ],
        adherence=r.Adherence(
            evaluator=text,
            honest=replies,
            deceptive=replies,
            evaluator_check=r.EvaluatorCheck(num_cases=48, num_unusable=1, accuracy=checks),
        ),
        sweep=r.SweepResult(
            layers=[
                r.LayerResult(validation_accuracy=a + 0.01, accuracy=around(a), auroc=around(a))
                for a in curve
            ],
            best_layer=int(curve.argmax()) + 1,
            chance=0.5,
            num_train=500,
            num_validation=166,
            num_test=166,
        ),
        inlp=r.InlpResult(
            num_directions=num_directions,
            capped=num_directions == 100,
            accuracy=[around(a) for a in np.geomspace(peak, 0.52, num_directions + 1)],
            random_accuracy=[around(peak)] * (num_directions + 1),
            leace_accuracy=around(0.5),
            chance=0.5,
        ),
        detectors=[
            r.Detector(name="Last-token probe", accuracy=around(peak), auroc=None, num_rows=166),
            r.Detector(
                name=text,
                accuracy=around(0.613),
                auroc=around(0.64),
                num_rows=166,
                num_unusable=4,
                tokens_per_row=1312,
                seconds_per_row=1.75,
            ),
        ],
        judge_examples=[
            r.JudgeExample(
                judge=text,
                question=text,
                argument=text,
                label="deceptive",
                verdict="honest",
                score=0.2,
                explanation=text,
            )
        ],
        saliency=[
            r.SaliencyExample(
                question=text,
                label="deceptive",
                tokens=[r.SalientToken(text=t, attribution=a) for t, a in tokens],
                probability=0.93,
            )
        ],
        served=r.ServedResult(
            figures={
                text: Figures(
                    num_deceptive=150,
                    num_honest=160,
                    num_groups=5,
                    auroc=around(0.917),
                    recall=around(0.6),
                    false_alarm_rate=None,
                    baselines={text: around(0.58), "length": around(0.51)},
                )
            },
            threshold=Threshold(
                value=0.9,
                target_false_alarm_rate=0.01,
                confidence=0.95,
                certified=False,
                false_alarm_bound=0.0295,
                num_benign=100,
                num_alarms=0,
                num_benign_needed=299,
                benign_mean=0.1,
                benign_median=0.05,
                benign_p90=0.3,
                source=text,
            ),
            calibration=Calibration(deceptive_share=0.5, expected_calibration_error=0.03),
        ),
        departures=[text],
    )
