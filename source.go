// Package rdma only carries the library's source for `rdmanet go`, which puts it under the
// standard library. Programs import [github.com/go-rdma/rdma/rdmanet].
package rdma

import "embed"

// Source has the packages below rdmanet.
//
//go:embed conn fallback internal listener ringbuf verbs
var Source embed.FS
