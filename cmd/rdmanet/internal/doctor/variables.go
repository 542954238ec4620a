package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/go-rdma/rdma/internal/settings"
)

// variable is an entry of the environment that seems meant for rdmanet.
type variable struct {
	name, value string
	effect      string // what the value comes to
	err         error  // why the value makes no sense
}

// injected matches what Kubernetes sets in every pod for a Service such as rdmanet or rdmanet-log.
var injected = regexp.MustCompile(`^RDMA\w+_(SERVICE_(HOST|PORT(_\w+)?)=|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=|PORT=(tcp|udp|sctp)://)`)

func readVariables(environ []string) []variable {
	var found []variable
	for _, entry := range slices.Sorted(slices.Values(environ)) {
		name, value, _ := strings.Cut(entry, "=")
		if !strings.HasPrefix(strings.ReplaceAll(strings.ToUpper(name), "_", ""), "RDMANET") || injected.MatchString(entry) {
			continue
		}
		effect, err := settings.Effect(name, value)
		found = append(found, variable{name, value, effect, err})
	}
	return found
}

// tryFolder reports why this process cannot list a folder and make files in it.
func tryFolder(dir string) error {
	if dir == "" {
		return nil
	}
	_, err := os.ReadDir(dir)
	if err == nil {
		var file *os.File
		if file, err = os.CreateTemp(dir, ".doctor"); err == nil {
			return errors.Join(file.Close(), os.Remove(file.Name()))
		}
	}
	return errors.Unwrap(err) // without the path
}

func (f *facts) checkVariables(r *Report) {
	if len(f.variables) == 0 {
		r.ok(Variables, "", "no RDMANET_* variable is set")
	}
	for _, v := range f.variables {
		finding := Finding{Check: Variables, Subject: v.name, Fix: "unset " + shellWord(v.name)}
		switch near := nearest(v.name); {
		case v.err != nil:
			finding.Status, finding.Detail = Fail, strings.TrimPrefix(v.err.Error(), v.name+"=")
			finding.Fix += "  # or correct it: every Dial and Listen fails"
		case near != v.name:
			finding.Status, finding.Detail = Warn, "unknown and ignored; the nearest known name is "+near
			// The value of an unknown variable is not shown: it may be a secret.
			if distance(strings.ToUpper(v.name), near) <= maxTypos && shellWord(v.name) == v.name && f.mayTake(near, v.value) {
				finding.Fix = fmt.Sprintf(`export %s="$%s"; %s`, near, v.name, finding.Fix)
			}
		case v.name == "RDMANET_DOOR_DIR" && f.doorDir != nil:
			finding.Status, finding.Detail = Fail, fmt.Sprintf("no door can be opened in %q: %v", f.settings.DoorDir, f.doorDir)
			finding.Fix = "sudo install -d -m 1777 " + shellWord(f.settings.DoorDir)
		default:
			finding.Status, finding.Detail, finding.Fix = OK, cmp.Or(v.effect, "empty, so the default holds"), ""
		}
		r.add(finding)
	}
}

// mayTake reports whether a known variable is unset, and would work with the value.
func (f *facts) mayTake(name, value string) bool {
	_, err := settings.Effect(name, value)
	return err == nil && !slices.ContainsFunc(f.variables, func(v variable) bool { return v.name == name })
}

// maxTypos is the distance up to which a name is taken for a known one.
const maxTypos = 3

func nearest(name string) string {
	name = strings.ToUpper(name)
	return slices.MinFunc(settings.Variables(), func(a, b string) int {
		return cmp.Compare(distance(name, a), distance(name, b))
	})
}

// distance counts the insertions, deletions and replacements that turn a into b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

var plainWord = regexp.MustCompile(`^\w+$`)

// shellWord quotes a name so that a command can be pasted safely.
func shellWord(name string) string {
	if plainWord.MatchString(name) {
		return name
	}
	return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
}
