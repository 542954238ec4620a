package suite

import (
	"fmt"

	"github.com/go-rdma/rdma/bench/internal/network"
	"github.com/go-rdma/rdma/bench/internal/peer"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/workload"
	"github.com/go-rdma/rdma/internal/settings"
)

// globalMemory is the suite for package pgas, against itself on TCP and against Redis.
func globalMemory() (all []trial.Workload) {
	add := func(name trial.WorkloadName, title string, size settings.Size, work workload.Global) *trial.Workload {
		all = append(all, trial.Workload{
			Name: "pgas-" + name, Title: "pgas " + title, Size: size, Subjects: ours, Baseline: network.TCP.Name, Target: goals{}.target,
			Contenders: []trial.Contender{work.On(network.RDMANet.Name, false), work.On(network.TCP.Name, true)},
		})
		return &all[len(all)-1]
	}
	for _, size := range []settings.Size{small, bulk} {
		add(sized("put", size), fmt.Sprintf("%v put", size), size, workload.GlobalPut(size))
		add(sized("get", size), fmt.Sprintf("%v get", size), size, workload.GlobalGet(size))
		add(sized("copy", size), fmt.Sprintf("%v third-party copy", size), size, workload.GlobalCopy(size))
	}
	add("malloc-free", "Free and Malloc", 0, workload.GlobalMalloc)
	addPeer(add("map-load", "map lookup", 0, workload.GlobalMap(workload.MapLoad)), peer.RedisGet(workload.MapKeys), 10)
	add("map-store", "map store", 0, workload.GlobalMap(workload.MapStore))
	add("map-reinsert", "map delete and store", 0, workload.GlobalMap(workload.MapReinsert))

	detour := trial.Workload{
		Name: "pgas-copy-to-put", Title: "pgas 64 B third-party copy against a put, on TCP", Size: small, Subjects: []trial.ContenderName{"tcp-copy"}, Baseline: "tcp-put",
		Target: goals{}.target, Contenders: []trial.Contender{workload.GlobalCopy(small).On("tcp-copy", true)},
	}
	addPeer(&detour, workload.GlobalPut(small).On("tcp-put", true), 1.0/3)
	return append(all, detour)
}
