image:
  repository: registry.example.com/muster
database:
  secret: muster-database
store:
  uri: s3://muster/jobs
  secret: muster-s3
  region: us-east-1
