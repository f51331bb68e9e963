# Every out persists: a stage checks its own outputs, redoes only what is stale or damaged, and
# leaves earlier results whole when it fails.
stages:
  fetch:
    foreach: ${data.fetch}
    do:
      cmd: pipeline fetch "${item}"
      outs:
        - datasets/${item}.tar: {persist: true}

  pack:
    foreach: ${data.id}
    do:
      cmd: pipeline pack "${key}"
      deps:
        - ${item}  # found by pipeline
      params:
        - seed
        - data.id
        - data.root
        - data.class_depth
        - data.find_copies
        - data.val_share
        - data.calibration_share
        - data.test_share
        - data.shard_size
        - data.max_unreadable
        - bundle.false_alarm_rate
      outs:
        - artifacts/shards/${key}: {persist: true}

  pack-ood:
    foreach: ${data.ood}
    do:
      cmd: pipeline pack "ood-${key}"
      deps:
        - ${item}
      params: [data.root, data.shard_size, data.max_unreadable]
      outs:
        - artifacts/shards/ood-${key}: {persist: true}

  precompute-priors:
    cmd: pipeline precompute-priors
    deps:
      - artifacts/shards
    params:
      - priors
      - effort
      - image_size
      - train.prior
      - train.trunk
      - bundle.detector
      - data.id
      - data.ood
      - data.new_to_priors
    outs:
      - artifacts/priors: {persist: true}

  # This also predicts, since torch is loaded. `predict` has work left when only the images that
  # training does not read have changed.
  train:
    cmd: pipeline train
    deps:
      - artifacts/priors/for-training.json
    params: [train, effort, seed, image_size]
    outs:
      - artifacts/weights: {persist: true}
      - results/curves: {persist: true, cache: false}

  predict:
    cmd: pipeline predict
    deps: [artifacts/weights, artifacts/priors, artifacts/shards]
    outs:
      - artifacts/networks: {persist: true}

  score:
    cmd: pipeline score
    deps:
      - artifacts/priors
      - artifacts/networks
    params:
      - score
      - seed
      - data.near
      - data.calibration_share
      - data.find_copies
      - data.new_to_priors
      - bundle.detector
      - bundle.false_alarm_rate
      - train.prior
      - train.networks
    outs:
      - artifacts/scores: {persist: true}
      - results/metrics.csv: {persist: true, cache: false}
    metrics:
      - results/metrics.json: {persist: true, cache: false}

  report:
    cmd: pipeline report
    deps: [artifacts/scores, artifacts/weights, results/metrics.json]
    outs:
      - results/report.html: {persist: true}
      - results/table.md: {persist: true, cache: false}
      - results/table.tex: {persist: true, cache: false}

  bundle:
    cmd: pipeline bundle
    deps:
      - artifacts/scores/choice
      - artifacts/priors/for-bundle.json
      - artifacts/weights
    params: [bundle, score.bank_size, data.new_to_priors]
    outs:
      - artifacts/bundle: {persist: true}

plots:
  - results/curves/train.csv: {x: step, y: loss, title: Training loss}
  - results/curves/val.csv: {x: epoch, y: accuracy, title: Validation accuracy}
