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
      # The layers of docs/architecture.md, from the top. Each rule names who may import
      # a layer, so a new package may import none of them until it is given a place.
      rules:
        testkit:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/internal/testkit, desc: the product imports no test equipment }
            - { pkg: testing, desc: the product imports no test equipment }
            - { pkg: github.com/stretchr/testify, desc: the product imports no test equipment }
        pgas:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit,cmd,examples,rdmanet/pgas}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/rdmanet/pgas, desc: imports point down }
        above-the-stream:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit,cmd,examples,rdmanet/pgas}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/rdmanet/rma, desc: imports point down }
            - { pkg: github.com/go-rdma/rdma/rdmanet/object, desc: imports point down }
            - { pkg: github.com/go-rdma/rdma/grpcdial, desc: imports point down }
            - { pkg: github.com/go-rdma/rdma/rdmahttp, desc: imports point down }
            - { pkg: github.com/go-rdma/rdma/rdmaprom, desc: imports point down }
        rdmanet:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit,cmd,examples,grpcdial,rdmahttp,rdmaprom,rdmanet}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/rdmanet$, desc: imports point down }
        process:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit,cmd,examples,rdmanet,internal/shell}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/internal/process, desc: imports point down }
        dial-and-accept:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit,cmd,examples,rdmanet,internal/shell,internal/process}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/fallback, desc: imports point down }
            - { pkg: github.com/go-rdma/rdma/listener, desc: imports point down }
        conn:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit,cmd,examples,grpcdial,rdmanet,internal/shell,internal/process,fallback,listener,conn}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/conn, desc: imports point down }
        peer:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit,cmd,examples,rdmanet,internal/process,fallback,listener,conn,internal/peer}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/internal/peer, desc: imports point down }
        link:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit,cmd,examples,rdmanet,internal/process,fallback,listener,conn,internal/peer,internal/ringio,internal/link}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/internal/link, desc: imports point down }
        kinds-of-link:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit,cmd,internal/process,internal/link/rdma,internal/link/shm}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/internal/link/shm, desc: the core sees only the interface in internal/link }
            - { pkg: github.com/go-rdma/rdma/internal/link/rdma, desc: the core sees only the interface in internal/link }
        verbs:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,internal/testkit,cmd,examples,internal/link/rdma/provider,verbs}/**"
          deny:
            - { pkg: github.com/go-rdma/rdma/verbs, desc: the core reaches devices through the provider }
        verbs-stands-alone:
          files: ["!$test", "${config-path}/verbs/**"]
          list-mode: lax
          allow: [github.com/go-rdma/rdma/verbs, github.com/go-rdma/rdma/internal/sharedcq]
          deny:
            - { pkg: github.com/go-rdma/rdma/, desc: imports point down }
        pure:
          files: ["!$test", "${config-path}/{internal/path,internal/wire,ringbuf}/**"]
          list-mode: lax
          allow: [github.com/go-rdma/rdma/internal/reason, github.com/go-rdma/rdma/internal/wire, github.com/go-rdma/rdma/ringbuf]
          deny:
            - { pkg: github.com/go-rdma/rdma/, desc: imports point down }
            - { pkg: golang.org/x/sys, desc: these packages do no I/O }
            - { pkg: syscall, desc: these packages do no I/O }
            - { pkg: os, desc: these packages do no I/O }
        grpc:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,cmd,examples,grpcdial,rdmahttp}/**"
          deny:
            - { pkg: google.golang.org/grpc, desc: only grpcdial and rdmahttp link gRPC or HTTP }
            - { pkg: net/http, desc: only grpcdial and rdmahttp link gRPC or HTTP }
        prometheus:
          files:
            - "!$test"
            - "!${config-path}/{bench,integration,examples,rdmaprom}/**"
          deny:
            - { pkg: github.com/prometheus, desc: only rdmaprom links Prometheus }
        unsafe:
          files:
            - "!$test"
            - "!${config-path}/{verbs,internal/link,internal/memfd,internal/spin,internal/testkit/sim,rdmanet/object,rdmanet/pgas,rdmanet/rma}/**"
          deny:
            - { pkg: unsafe, desc: "unsafe belongs in verbs, the links, waiting and the typed-memory code" }
