name: Image

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  image:
    needs: ci
    runs-on: ubuntu-latest
    timeout-minutes: 120
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        include:
          # The release that the Dockerfile names.
          - suffix: ""
            vllm: ""
          # The newest release whose image is CUDA 13.0, for hosts with driver 580 or 590.
          - suffix: -cuda13.0
            vllm: 0.34.0
    env:
      SUFFIX: ${{ matrix.suffix }}
      VLLM: ${{ matrix.vllm }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for vLLM's image
        run: |
          sudo rm -rf /usr/share/dotnet /usr/local/lib/android /usr/local/.ghcup /opt/hostedtoolcache/*
          docker image prune --all --force
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # One Docker v2 manifest and no OCI index, so that a copy in ECR works on SageMaker.
      - name: Build
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}$SUFFIX"
          echo "IMAGE=$image" >> "$GITHUB_ENV"
          docker buildx build --platform linux/amd64 --provenance=false --sbom=false \
            ${VLLM:+--build-arg "VLLM_VERSION=$VLLM"} \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --output "type=image,name=$image,oci-mediatypes=false" .
      - name: Test the built image
        run: TEST_IMAGE="$IMAGE" TEST_IMAGE_VLLM="$VLLM" make image-test ENGINE=cpu
      - name: Push
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          echo "$TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          docker push "$IMAGE"
          echo "Pushed $IMAGE" >> "$GITHUB_STEP_SUMMARY"
