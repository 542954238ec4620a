package pgas

import (
	"cmp"
	"hash/crc32"
	"net"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// environment looks variables up.
type environment func(name string) string

func (env environment) get(name string) string { return strings.TrimSpace(env(name)) }

// launchers are in the order of precedence: an mpirun may run inside a Slurm job,
// and either in a pod.
var launchers = []struct {
	rank, size string
	// complete fills in what it knows of where the ranks meet.
	complete func(environment, *settings)
}{
	{"PGAS_RANK", "PGAS_SIZE", nil},
	{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", environment.openMPI},
	{"PMI_RANK", "PMI_SIZE", environment.slurm}, // MPICH's mpirun, and srun with PMI
	{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", environment.slurm},
	{"JOB_COMPLETION_INDEX", "PGAS_SIZE", nil},
}

func (env environment) launch(s *settings) error {
	for _, l := range launchers {
		// A Slurm batch script has a rank, but is no step of srun's.
		if env.get(l.rank) == "" || l.rank == "SLURM_PROCID" && env.get(l.size) == "" {
			continue
		}
		var numbers [2]int64
		for i, name := range []string{l.rank, l.size} {
			var err error
			if numbers[i], err = strconv.ParseInt(env.get(name), 10, 32); err != nil {
				return configError("%s is %q; %s and %s must be this process's rank and the number of ranks", name, env.get(name), l.rank, l.size)
			}
		}
		if s.Rank, s.Size = Rank(numbers[0]), int(numbers[1]); l.complete != nil && s.Root == "" {
			l.complete(env, s)
		}
		if l.rank == "OMPI_COMM_WORLD_RANK" {
			s.Secret = cmp.Or(s.Secret, env.get("OMPI_MCA_orte_precondition_transports")) // random for each job
		}
		return nil
	}
	if env.get("PGAS_SIZE") != "" || s.Root != "" {
		return configError("there is a size or a root, but no rank; set PGAS_RANK and PGAS_SIZE, or start the program with mpirun, srun or an indexed job")
	}
	s.Size = 1
	return nil
}

// openMPI has ranks on one host meet in the job's private folder.
func (env environment) openMPI(s *settings) {
	if folder := env.get("PMIX_SERVER_TMPDIR"); folder != "" && env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == strconv.Itoa(s.Size) {
		s.meeting = filepath.Join(folder, "pgas-"+strconv.FormatUint(uint64(crc32.ChecksumIEEE([]byte(env.get("PMIX_NAMESPACE")))), 16))
	}
}

var laterInRange = regexp.MustCompile(`\[(\d+)[^\]]*\]`)

// slurm has rank 0 listen on the step's first node, at a port that the job and the
// step give, below those that Linux hands out.
func (env environment) slurm(s *settings) {
	const firstPort, ports = 20000, 12000
	host, _, _ := strings.Cut(laterInRange.ReplaceAllString(env.get("SLURM_STEP_NODELIST"), "$1"), ",")
	if host != "" {
		step := crc32.ChecksumIEEE([]byte(env.get("SLURM_JOB_ID") + "." + env.get("SLURM_STEP_ID")))
		s.Root = net.JoinHostPort(host, strconv.Itoa(int(firstPort+step%ports)))
	}
}
