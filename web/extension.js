/** Register wan-sp's commands, menu items and status display with ComfyUI's page. */

import { app } from "../../scripts/app.js";
import { watchStatus } from "./status.js";
import { useAllGPUs } from "./use_all_gpus.js";
import { useOneGPU } from "./use_one_gpu.js";

const COMMANDS = [
  { id: "WanSP.UseAllGPUs", label: "Use All GPUs", icon: "pi pi-clone", function: useAllGPUs },
  { id: "WanSP.UseOneGPU", label: "Use One GPU", icon: "pi pi-stop", function: useOneGPU },
];

app.registerExtension({
  name: "WanSP",
  commands: COMMANDS,
  menuCommands: [{ path: ["Wan SP"], commands: COMMANDS.map(({ id }) => id) }],
  getCanvasMenuItems: () => [
    null, // A separator.
    ...COMMANDS.map(({ id, label }) => ({
      content: label,
      callback: () => void app.extensionManager.command.execute(id),
    })),
  ],
  setup: watchStatus,
});
