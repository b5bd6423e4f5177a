# Trains on digits, evaluates every epoch's weights, and gates the best of them against a baseline.
# The command exits with 1 unless the best is surely within 0.01 of the baseline's accuracy, or above it.
#
#   python examples/digits/digits_site.py &
#   MUSTER_ALLOW_NETWORKS=127.0.0.1/32 muster serve &
#   muster submit examples/digits/sweep.yaml
jobs:
  training-images:
    kind: download
    params: {manifest: train.csv}
    resources: &gang {workers: 2}
  test-images:
    kind: download
    params: {manifest: test.csv}
    resources: *gang
  training:
    kind: run
    params:
      code: .
      entrypoint: train.py
      args: [--epochs, "4"]
      inputs: {images: "job://training-images"}
    resources: *gang
  baseline:
    kind: evaluate
    params: &evaluation
      model: python:digits_cnn:build
      code: digits_cnn.py
      weights: job://training/epoch1.safetensors  # Yours would be the model in production.
      task: image-classification
      data: job://test-images
      slices: [label]
    resources: *gang
  epochs:
    kind: sweep
    params:
      job: {kind: evaluate, params: *evaluation}
      matrix:
        params.weights: job://training/epoch*.safetensors
      metric: accuracy
    resources: *gang
  gate:
    kind: gate
    params:
      baseline: job://baseline
      candidate: job://epochs
      metric: accuracy
      margin: 0.01
      require_no_worse: true
