apiVersion: v2
name: muster
description: A job service for ML teams, as a RayService. Needs KubeRay 1.7 or later, PostgreSQL and S3.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
