//go:build tidy

package release

// go mod tidy does not look into testdata. These imports keep what its programs need
// in go.mod.
import (
	_ "github.com/hashicorp/yamux"
	_ "google.golang.org/grpc/health"

	_ "github.com/go-rdma/rdma/grpcdial"
	_ "github.com/go-rdma/rdma/rdmahttp"
	_ "github.com/go-rdma/rdma/rdmanet/object"
	_ "github.com/go-rdma/rdma/rdmanet/pgas"
	_ "github.com/go-rdma/rdma/verbs"
)
