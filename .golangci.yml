version: "2"

run:
  timeout: 10m
  allow-serial-runners: true

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt]

linters:
  default: standard
  enable:
    - depguard
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - testifylint
    - unconvert
    - unparam

  exclusions:
    # Unchecked Close and Print errors.
    presets: [std-error-handling]
    rules:
      # An io.Reader returns io.EOF itself, and callers compare it so.
      - linters: [errorlint]
        source: '[=!]= io\.EOF'

  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    testifylint:
      # Whether a test can go on after a failed check is its author's call.
      disable: [require-error]
    depguard:
      rules:
        grpc:
          files: ["!$test", "!**/grpcdial/**", "!**/rdmahttp/**", "!**/examples/**", "!**/bench/**", "!**/cmd/**", "!**/integration/**"]
          deny:
            - { pkg: google.golang.org/grpc, desc: only grpcdial links gRPC }
            - { pkg: net/http, desc: only rdmahttp links net/http }
        below-the-front-door:
          files:
            - "!$test"
            - "${config-path}/fallback/**"
            - "${config-path}/listener/**"
            - "${config-path}/internal/handshake/**"
            - "${config-path}/conn/**"
            - "${config-path}/internal/fabric/**"
            - "${config-path}/ringbuf/**"
            - "${config-path}/verbs/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/rdmanet, desc: imports point down }
            - { pkg: github.com/go-rdma/rdma/grpcdial, desc: imports point down }
        below-set-up:
          files:
            - "!$test"
            - "${config-path}/conn/**"
            - "${config-path}/internal/fabric/**"
            - "${config-path}/ringbuf/**"
            - "${config-path}/verbs/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/fallback, desc: imports point down }
            - { pkg: github.com/go-rdma/rdma/listener, desc: imports point down }
            - { pkg: github.com/go-rdma/rdma/internal/handshake, desc: imports point down }
        below-conn:
          files:
            - "!$test"
            - "${config-path}/internal/fabric/**"
            - "${config-path}/ringbuf/**"
            - "${config-path}/verbs/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/conn, desc: imports point down }
        unsafe:
          files: ["!$test", "!**/verbs/**", "!**/internal/fabric/**", "!${config-path}/rdmanet/*/**"]
          deny:
            - { pkg: unsafe, desc: "unsafe belongs in verbs, the links and the typed-memory code" }
