# Put it beside a urls.csv with the columns url and label, and run: muster submit pipeline.yaml
jobs:
  shards:
    kind: download
    params:
      manifest: urls.csv
      content: image
    resources: {workers: 2}
  scores:
    kind: evaluate
    params:
      model: timm:resnet18.a1_in1k
      task: image-classification
      data: job://shards
    resources: {workers: 2}
